"""Calling a reward that may never return."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class RewardTimeout(BaseException):
    """Not an Exception, so that a reward's own `except Exception` cannot swallow it."""


def within(seconds: float, call: Callable[[], T]) -> T:
    if threading.current_thread() is threading.main_thread():
        return _under_alarm(seconds, call)
    return _in_thread(seconds, call)


def _under_alarm(seconds: float, call: Callable[[], T]) -> T:
    """An alarm also breaks into a runaway regex, and leaves the reward free to use signals."""

    def ring(*_: object) -> None:
        raise RewardTimeout

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _in_thread(seconds: float, call: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if wait([result], seconds).not_done:
        raise RewardTimeout
    return result.result()
