"""Feeding trackers from threads of their own, so that neither a fault nor a hang stops training."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from queue import Queue

from ray_rlhf.errors import InputError, first_line
from ray_rlhf.records import Metrics
from ray_rlhf.redaction import expand
from ray_rlhf.reporting.trackers import TRACKERS, Log, TrackedRun

_FLUSH_SECONDS = 60  # at a run's end


class _UnfinishedError(Exception):
    """Tells a tracker that the run did not reach its end."""


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"tracking.to: {name} is not installed; install 'ray-rlhf[{name}]'")


@contextmanager
def tracking(names: Iterable[str], run: TrackedRun, say: Callable[[str], None]) -> Iterator[Log]:
    threads: list[_TrackerThread] = []
    last, finished = -1, False

    def log(step: int, metrics: Metrics) -> None:
        nonlocal last
        if last < 0:  # start late, so that no thread imports while the learner does
            threads.extend(_TrackerThread(name, run, say) for name in dict.fromkeys(names))
        for thread in threads if step > last else ():  # a restart repeats steps
            thread.queue.put((step, {k: v for k, v in metrics.items() if math.isfinite(v)}))
        last = max(last, step)

    try:
        yield log
        finished = True
    finally:
        for thread in threads:
            thread.queue.put(finished)
        for thread in threads:
            thread.wait()


def _expanded(run: TrackedRun) -> TrackedRun:
    return replace(run, project=expand(run.project), name=expand(run.name))


class _TrackerThread:
    def __init__(self, name: str, run: TrackedRun, say: Callable[[str], None]) -> None:
        self.name, self.run, self.say, self.failed = name, run, say, False
        self.queue: Queue[tuple[int, Metrics] | bool] = Queue()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def wait(self) -> None:
        self.thread.join(_FLUSH_SECONDS)
        if self.thread.is_alive():
            self.say(f"The tracker {self.name} does not answer, so it may lack the last steps")

    def _work(self) -> None:
        with (
            self._reporting_errors(),
            suppress(_UnfinishedError),
            TRACKERS[self.name](_expanded(self.run)) as log,
        ):
            while not isinstance(item := self.queue.get(), bool):
                with self._reporting_errors():
                    log(*item)
            if not item:
                raise _UnfinishedError

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                self.say(
                    f"The tracker {self.name} failed, and the run goes on: {first_line(error)}"
                )
            self.failed = True
