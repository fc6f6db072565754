"""Feeding trackers from threads of their own, so that neither a fault nor a hang stops training."""

import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from ray_rlhf.errors import InputError, first_line
from ray_rlhf.records import Metrics
from ray_rlhf.reporting.trackers import TRACKERS, Log, Tracked

_PATIENCE_SECONDS = 60  # at a run's end


class _UnfinishedError(Exception):
    """Tells a tracker that the run did not reach its end."""


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"tracking.to: {name} is not installed; install 'ray-rlhf[{name}]'")


@contextmanager
def tracking(names: Iterable[str], run: Tracked, say: Callable[[str], None]) -> Iterator[Log]:
    feeds: list[_Feed] = []
    last, finished = -1, False

    def log(step: int, metrics: Metrics) -> None:
        nonlocal last
        if last < 0:  # only now, so that no thread imports a library while the learner does
            feeds.extend(_Feed(name, run, say) for name in dict.fromkeys(names))
        for feed in feeds if step > last else ():  # steps are done again after a worker's death
            feed.due.put((step, {k: v for k, v in metrics.items() if math.isfinite(v)}))
        last = max(last, step)

    try:
        yield log
        finished = True
    finally:
        for feed in feeds:
            feed.due.put(finished)
        for feed in feeds:
            feed.wait()


class _Feed:
    def __init__(self, name: str, run: Tracked, say: Callable[[str], None]) -> None:
        self.name, self.run, self.say, self.failed = name, run, say, False
        self.due: queue.Queue[tuple[int, Metrics] | bool] = queue.Queue()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def wait(self) -> None:
        self.thread.join(_PATIENCE_SECONDS)
        if self.thread.is_alive():
            self.say(f"The tracker {self.name} does not answer, so it may lack the last steps")

    def _work(self) -> None:
        with self._forgiving(), suppress(_UnfinishedError), TRACKERS[self.name](self.run) as log:
            while not isinstance(item := self.due.get(), bool):
                with self._forgiving():
                    log(*item)
            if not item:
                raise _UnfinishedError

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                self.say(
                    f"The tracker {self.name} failed, and the run goes on: {first_line(error)}"
                )
            self.failed = True
