"""`chat`: a conversation with one model in the terminal, in this process."""

from __future__ import annotations

import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_rlhf.commands.served_sources import open_sources
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.records import Messages
from ray_rlhf.core.waiting import waiting
from ray_rlhf.reporting.terminal import printable
from ray_rlhf.serving.calls import ApiError, Completion, Delta, ModelCall

if TYPE_CHECKING:
    from ray_rlhf.rollout.served.backend import ServedBackend

_CLEAR = "/clear"


def chat(
    given: str, overrides: list[str], temperature: float | None, max_tokens: int | None
) -> None:
    """Each line of standard input is a turn. Only the replies' content goes to standard output."""
    backend = _load(given, overrides)
    (name,) = backend.names
    chats = backend.served[name].codec.encoder.chat
    if not chats:
        _note(f"{name} has no chat template, so it continues each line, with no history.")
    history: Messages = []
    for line in _lines():
        if line == _CLEAR:
            history = []
            continue
        asked = [*history, {"role": "user", "content": line}]
        call = ModelCall(
            name, asked if chats else line, {}, max_tokens, temperature=temperature, stream=True
        )
        try:
            reply = _reply(backend, call)
        except ApiError as error:
            advice = f" Enter {_CLEAR} to start a new conversation." if chats and history else ""
            _note(error.message + (advice if error.code == "context_length_exceeded" else ""))
        else:
            history = [*asked, reply] if reply else history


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
        _note(f"{_CLEAR} starts a new conversation, Ctrl-C stops a reply, and Ctrl-D quits.")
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
