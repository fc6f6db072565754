"""Showing what a long wait is for, on standard error.

    with waiting("Tokenising the rows") as wait:
        for row in wait.counting(rows): ...

A terminal gets a spinner, which leaves nothing behind. A log, a pipe or a notebook gets a plain
line, which is repeated while nothing else is said. A wait that ends quickly shows nothing.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from time import monotonic
from typing import Any, TextIO, TypeVar

T = TypeVar("T")

SWITCH = "RAY_RLHF_PROGRESS"  # with 0 in this environment variable, no wait is shown
_DELAY = 0.5
_TICK = 0.1
_REPEAT = 5.0, 60.0  # a plain line is repeated after a fifth of its wait, within these seconds
_ERASE = "\r\x1b[K"


@dataclass(eq=False)
class Wait:
    doing: str
    began: float
    total: int | None = None
    status: Callable[[], str] = str  # more to show, which is asked for whenever it is shown
    done: int = 0
    at_once: bool = False
    announced: bool = False
    delay: float = _DELAY  # seconds before it is shown

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        """The items, each of which counts as done when the next is asked for."""
        for item in items:
            yield item
            self.done += 1

    def describe(self, now: float) -> str:
        count = f"{self.done:,} of {self.total:,}" if self.total else f"{self.done:,}"
        minutes, seconds = divmod(int(now - self.began), 60)
        figures = [count] if self.done or self.total else []
        if status := self.status():
            figures.append(status)
        if minutes or seconds:
            figures.append(f"{minutes} min {seconds} s" if minutes else f"{seconds} s")
        return f"{self.doing} ({', '.join(figures)})" if figures else self.doing


@contextmanager
def waiting(
    doing: str, total: int | None = None, status: Callable[[], str] = str, at_once: bool = False
) -> Iterator[Wait]:
    """Show `doing` while the block runs. Waits may nest, and the latest one is shown.

    `doing` is shown as it is, so it must hold no text of the user's. `total` is what the wait's
    `done` will reach. `status` describes progress that the block cannot count, and is called from
    another thread. `at_once` is for a wait that is known to be long. It also works as a decorator.
    """
    wait = Wait(doing, monotonic(), total, status, at_once=at_once)
    if os.environ.get(SWITCH) == "0" or sys.stderr is None:
        yield wait
        return
    try:
        _display.add(wait)
        yield wait
    finally:
        _display.remove(wait)


def note_output() -> None:
    """Something else was just said, so a log needs no reminder of a wait for a while."""
    _display.last_line = monotonic()


class _Display:
    """The open waits of all threads, and the thread that shows them while there are any."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waits: list[Wait] = []
        self.spinner: _Spinner | None = None
        self.ended = threading.Event()
        self.last_line = 0.0

    def add(self, wait: Wait) -> None:
        with self.lock:
            self.waits.append(wait)
            if len(self.waits) == 1:
                self.spinner = _Spinner(self.lock) if _can_spin(sys.stderr) else None
                self.ended = threading.Event()
                threading.Thread(target=self._follow, args=(self.ended,), daemon=True).start()
            if wait.at_once:
                self.show(monotonic())

    def remove(self, wait: Wait) -> None:
        with self.lock:
            self.waits = [other for other in self.waits if other is not wait]
            if not self.waits:
                self.ended.set()
                if self.spinner:
                    self.spinner.close()
                self.spinner = None

    def _follow(self, ended: threading.Event) -> None:
        while not ended.wait(_TICK):
            self.show(monotonic())

    def show(self, now: float) -> None:
        with self.lock, suppress(OSError, ValueError):  # a closed stream must not end the work
            due = self.waits[:]
            while due and not (due[-1].at_once or now - due[-1].began >= due[-1].delay):
                due.pop()
            if not due or _under_live_display(sys.stderr):
                return
            if self.spinner:
                self.spinner.draw(due[-1].describe(now))
                return
            shortest, longest = _REPEAT
            interval = min(max((now - due[-1].began) / 5, shortest), longest)
            overdue = due[-1:] if now - self.last_line >= interval else []
            for wait in [wait for wait in due if not wait.announced] or overdue:
                wait.announced, self.last_line = True, now
                sys.stderr.write(f"{wait.describe(now)}\n")
                sys.stderr.flush()


class _Spinner:
    """The terminal's last line. It gives way to whatever else the process prints."""

    def __init__(self, lock: threading.RLock) -> None:
        self.lock, self.terminal, self.frames = lock, sys.stderr, cycle("|/-\\")
        self.drawn = False
        self.line_is_free = True  # and not begun by a prompt or a progress bar
        self.streams = {
            name: _SharedStream(stream, self)
            for name in ("stdout", "stderr")
            if (stream := getattr(sys, name)) is not None
        }
        for name, shared in self.streams.items():
            setattr(sys, name, shared)

    def draw(self, text: str) -> None:
        if self.line_is_free:
            width = os.get_terminal_size(self.terminal.fileno()).columns or 80
            self.terminal.write(_ERASE + f"{next(self.frames)} {text}"[: width - 1])
            self.terminal.flush()
            self.drawn = True

    def erase(self) -> None:
        if self.drawn:
            self.drawn = False
            with suppress(OSError, ValueError):
                self.terminal.write(_ERASE)
                self.terminal.flush()

    def close(self) -> None:
        self.erase()
        for name, shared in self.streams.items():
            if getattr(sys, name) is shared:
                setattr(sys, name, shared.original)


class _SharedStream:
    """Stands in for a standard stream, and erases the spinner before each write."""

    def __init__(self, original: TextIO, spinner: _Spinner) -> None:
        self.original, self.spinner = original, spinner

    def write(self, text: str) -> int:
        with self.spinner.lock:
            self.spinner.erase()
            written = self.original.write(text)
            if text:
                self.spinner.line_is_free = text.endswith("\n")
            return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def _can_spin(stream: TextIO) -> bool:
    """Some notebooks' streams claim to be terminals, but they have no size."""
    try:
        os.get_terminal_size(stream.fileno())
    except (OSError, ValueError, AttributeError):
        return False
    return stream.isatty() and os.environ.get("TERM") != "dumb" and not _under_live_display(stream)


def _under_live_display(stream: TextIO) -> bool:
    """Whether rich is showing a progress bar or a table, which already shows that work goes on."""
    return hasattr(stream, "rich_proxied_file")


def _start_afresh() -> None:
    """A forked child has no waits, and must not need a lock that its parent's thread held."""
    global _display
    if _display.spinner:
        _display.spinner.lock, _display.spinner.drawn = threading.RLock(), False
    _display = _Display()


_display = _Display()
os.register_at_fork(after_in_child=_start_afresh)
