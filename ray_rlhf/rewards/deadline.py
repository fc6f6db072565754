"""Calling a reward that may never return.

SIGALRM is left alone, because rewards use it themselves: Math-Verify cancels any pending alarm.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")


class RewardTimeout(BaseException):
    """Not an Exception, so that a reward's own `except Exception` cannot swallow it."""


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises `RewardTimeout` if the call takes longer."""
    return _with_signal(seconds, call) if on_main_thread() else _in_thread(seconds, call)


def map_in_threads(call: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    """After an error or a `RewardTimeout`, this does not wait for the remaining calls."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _with_signal(seconds: float, call: Callable[[], T]) -> T:
    """A thread interrupts a call that waits. A CPU timer interrupts one that holds the GIL."""
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def handle(*_: object) -> None:
        if time.monotonic() >= deadline and not done.is_set():
            raise RewardTimeout

    def watch() -> None:
        while not done.wait(max(deadline - time.monotonic(), 0.5)):
            signal.pthread_kill(main, signal.SIGPROF)

    handler, watchdog = signal.signal(signal.SIGPROF, handle), threading.Thread(target=watch)
    timer = signal.setitimer(signal.ITIMER_PROF, seconds, 0.5)
    watchdog.start()
    try:
        return call()
    finally:
        done.set()
        watchdog.join()
        signal.setitimer(signal.ITIMER_PROF, *timer)
        if handler != signal.SIG_DFL:  # by default, a signal still on its way would kill us
            signal.signal(signal.SIGPROF, handler)


def _in_thread(seconds: float, call: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    if wait([result], seconds).not_done:
        # Raise in that thread too, or a runaway computation would keep its core.
        identity, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(RewardTimeout)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, error)
        raise RewardTimeout
    return result.result()
