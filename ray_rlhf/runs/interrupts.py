"""Ctrl-C and SIGTERM: the first lets the step finish and be saved, and a second quits at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ray_rlhf.records import Command

_forking = threading.local()


class Interrupts:
    """Turns signals into commands for the training loop."""

    def __init__(self) -> None:
        self.received = False
        self.can_save = False  # false until the workers are up
        self.quitting = False  # the main thread has left, and the other threads must follow

    def next_command(self) -> Command:
        if self.quitting:
            raise KeyboardInterrupt
        return "pause" if self.received else "go"

    @contextmanager
    def handling(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, *_: object) -> None:
        again, self.received = self.received, True
        if again or not self.can_save:
            self.quitting = True
            raise KeyboardInterrupt
        os.write(2, b"\nSaving after this step; Ctrl-C again quits at once\n")  # takes no lock


def _block_terminate() -> None:
    """Python drops a signal that reaches a child just after the fork, unless it is blocked."""
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(getattr(handler, "__self__", None), Interrupts):
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_terminate(in_child: bool) -> None:
    """A child that the user's code forks must end when that code terminates it."""
    if (mask := vars(_forking).pop("mask", None)) is not None:
        if in_child:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


os.register_at_fork(
    before=_block_terminate,
    after_in_parent=lambda: _unblock_terminate(in_child=False),
    after_in_child=lambda: _unblock_terminate(in_child=True),
)
