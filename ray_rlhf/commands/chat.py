"""`chat`: a conversation with one model in the terminal, in this process."""

from __future__ import annotations

import shlex
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray_rlhf.commands.served_sources import open_sources
from ray_rlhf.config.paths import expanded
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.input_limits import IMAGE_SIZE
from ray_rlhf.core.records import Messages
from ray_rlhf.core.waiting import waiting
from ray_rlhf.reporting.terminal import printable
from ray_rlhf.serving.calls import ApiError, Completion, Delta, ModelCall
from ray_rlhf.text.image_marks import mark

if TYPE_CHECKING:
    from ray_rlhf.rollout.served.backend import ServedBackend
    from ray_rlhf.serving.codec import CallCodec

_CLEAR, _IMAGE = "/clear", "/image"


def chat(
    given: str, overrides: list[str], temperature: float | None, max_tokens: int | None
) -> None:
    """Each line of standard input is a turn. Only the replies' content goes to standard output."""
    backend = _load(given, overrides)
    (name,) = backend.names
    codec = backend.served[name].codec
    if not (chats := codec.encoder.chat):
        _note(f"{name} has no chat template, so it continues each line, with no history.")
    history: Messages = []
    shown, attached = list[Image](), list[Image]()  # in the history, and for the next turn
    for line in _lines():
        if line == _CLEAR:
            history, shown, attached = [], [], []
            continue
        if line.split()[0] == _IMAGE:
            try:
                attached.append(_attachment(line.strip().removeprefix(_IMAGE).strip(), codec))
            except InputError as error:
                if not sys.stdin.isatty():  # the next line would be answered without its image
                    raise
                _note(f"Nothing was attached: {error}.")
            continue
        asked = [*history, {"role": "user", "content": "".join(map(mark, attached)) + line}]
        call = ModelCall(
            name,
            asked if chats else line,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=True,
            images=(*shown, *attached),
        )
        attached = []
        try:
            reply = _reply(backend, call)
        except ApiError as error:
            advice = f" Enter {_CLEAR} to start a new conversation." if chats and history else ""
            _note(error.message + (advice if error.code == "context_length_exceeded" else ""))
        else:
            if reply:
                history, shown = [*asked, reply], list(call.images)


def _attachment(written: str, codec: CallCodec) -> Image:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if isinstance(refusal := codec.codec.processor, str):
        raise InputError(refusal)
    if not codec.encoder.chat:
        raise InputError("an image needs a chat template, and this model has none")
    names = [written]
    with suppress(ValueError):
        names.append(" ".join(shlex.split(written)))
    try:
        for path in filter(Path.is_file, (Path(expanded(name)) for name in names)):
            IMAGE_SIZE.check(path.stat().st_size, path)
            return Image.from_bytes(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {written:.200}: {error.strerror}") from None
    raise InputError(f"there is no file {written!r:.200}; enter {_IMAGE} and the path of an image")


def _load(given: str, overrides: list[str]) -> ServedBackend:
    with waiting("Starting the chat"), open_sources([given], overrides) as sources:
        if len(sources) > 1:
            raise InputError(f"{given} is a sweep; give one of the folders in its trials/")
        import_libraries()

        from ray_rlhf.commands.served_models import load_served
        from ray_rlhf.rollout.served.backend import ServedBackend

        backend = ServedBackend(list(sources))
        backend.load(*load_served(sources))
    for notice in notices.take():
        _note(notice)
    return backend


def _lines() -> Iterator[str]:
    """Those that are not blank, until the input ends, or until Ctrl-C at the prompt."""
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if prompt := "> " if sys.stdin.isatty() and sys.stdout.isatty() else "":
        import_module("readline")  # which gives `input` its line editing
        _note(f"{_IMAGE} PATH attaches an image, and {_CLEAR} starts a new conversation.")
        _note("Ctrl-C stops a reply, and Ctrl-D quits.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input(prompt).rstrip("\r")).strip():
                yield line
    if prompt:
        print()


def _reply(backend: ServedBackend, call: ModelCall) -> dict[str, Any] | None:
    """Print it as it comes. Returns its message, or None if the user stopped it."""
    events: deque[Delta | Completion | ApiError | None] = deque()
    cancel, shown = backend.submit(None, call, events.append), _Shown()

    def stop(*_: object) -> None:
        cancel()
        events.append(None)

    with ExitStack() as undo:
        undo.callback(shown.close)
        if sys.stdin.isatty():
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, stop))
        while isinstance(event := _next(events, backend.step), Delta):
            shown.add(event.reasoning, event.content)
        if isinstance(event, ApiError):
            raise event
        if event:
            shown.complete(event.message)
    if event and event.finish_reason == "length":
        _note(f"The reply was cut off after {event.completion_tokens} tokens.")
    return event.message if event else None


def _next(events: deque[Any], step: Callable[[], None]) -> Any:
    while not events:
        step()
    return events.popleft()


class _Shown:
    """A reply on the screen. Its reasoning goes to standard error."""

    def __init__(self) -> None:
        self.reasoning = self.content = 0  # characters so far
        self.thinking = self.answering = False

    def add(self, reasoning: str, content: str) -> None:
        if reasoning:
            label = "" if self.thinking else "[reasoning] "
            print(label + printable(reasoning), end="", file=sys.stderr, flush=True)
            self.thinking = True
        if content:
            self._end_reasoning()
            print(printable(content), end="", flush=True)
            self.answering = True
        self.reasoning += len(reasoning)
        self.content += len(content)

    def complete(self, message: dict[str, Any]) -> None:
        reasoning = message.get("reasoning_content", "")
        self.add(reasoning[self.reasoning :], message["content"][self.content :])
        self.answering = True  # an empty reply has its line too

    def close(self) -> None:
        self._end_reasoning()
        if self.answering:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self.thinking:
            print(file=sys.stderr)
            self.thinking = False


def _note(line: str) -> None:
    print(printable(line), file=sys.stderr)
