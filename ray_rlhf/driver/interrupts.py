"""Ctrl-C and SIGTERM: the first lets the step finish and be saved, and a second quits at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_QUIT_SECONDS = 5  # for cleaning up after a second Ctrl-C, in a process of our own
_forking = threading.local()


class Interrupts:
    """Notes the signals, for the training loop to act on between steps."""

    owns_process = False  # true in the command line, and false in a user's program

    def __init__(self) -> None:
        self.received = False
        self.can_save = False  # false until the workers are up
        self.quitting = False  # the main thread has left, and the other threads must follow

    def check(self, saving: bool = False) -> None:
        """Raise if this thread should give up. One that is `saving` outlasts a first signal."""
        if self.quitting or (self.received and not saving):
            raise KeyboardInterrupt

    @contextmanager
    def handling(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        undo.callback(signal.signal, number, signal.signal(number, self._handle))
                undo.enter_context(self._counting())
            yield

    @contextmanager
    def _counting(self) -> Iterator[None]:
        """Python calls a handler only between calls into C, and once for all the signals so far.

        But it writes each signal to its wakeup pipe as it comes, so a thread can count them.
        """
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        threading.Thread(target=self._count, args=[reader], daemon=True).start()
        earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            os.close(writer)

    def _count(self, reader: int) -> None:
        """Only Ctrl-C counts here, since `timeout` sends its one SIGTERM twice in an instant."""
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            count = 0
            while count < 2 and (numbers := pipe.read(64)):
                count += numbers.count(signal.SIGINT)
            if count >= 2:
                self.quitting = True
                if self.owns_process:
                    time.sleep(_QUIT_SECONDS)
                    _end_process()
            pipe.read()  # a closed pipe would make the next signal an error

    def _handle(self, *_: object) -> None:
        again, self.received = self.received, True
        if again or self.quitting or not self.can_save:
            self.quitting = True
            raise KeyboardInterrupt
        os.write(2, b"\nSaving after this step; Ctrl-C again quits at once\n")  # takes no lock


def _end_process() -> None:
    """Something does not give way. The run's folder is made to survive a kill at any time."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(130)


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
            signal.set_wakeup_fd(-1)  # or the terminal's one Ctrl-C would count twice
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


os.register_at_fork(
    before=_block_terminate,
    after_in_parent=lambda: _unblock_terminate(in_child=False),
    after_in_child=lambda: _unblock_terminate(in_child=True),
)
