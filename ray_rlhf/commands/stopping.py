"""Ctrl-C and SIGTERM: the first lets the step end and be saved, and a second quits at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ray_rlhf.records import Order


class Stop:
    def __init__(self) -> None:
        self.asked = False
        self.gently = False  # until the workers are up, there is nothing to save
        self.abandoned = False  # the main thread has left, and the others must follow

    def order(self) -> Order:
        if self.abandoned:
            raise KeyboardInterrupt
        return "pause" if self.asked else "go"

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        undo.callback(signal.signal, number, signal.signal(number, self._hear))
            yield

    def _hear(self, *_: object) -> None:
        again, self.asked = self.asked, True
        if again or not self.gently:
            self.abandoned = True
            raise KeyboardInterrupt
        os.write(2, b"\nSaving after this step; Ctrl-C again quits at once\n")  # takes no lock
