"""Keeping trackers equal to metrics.jsonl.

Each is fed by a thread of its own, so that neither a fault nor a hang stops training.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import takewhile
from queue import Queue

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.records import Metrics
from ray_rlhf.core.redaction import expand
from ray_rlhf.reporting.trackers import TRACKERS, Log, TrackedRun
from ray_rlhf.store.journal import Journal

_FLUSH_SECONDS = 60  # at a run's end
_INTERRUPTED_SECONDS = 5  # after Ctrl-C. What is left out then is sent on resuming

# A step's metrics; the run, to open it at its `first_step`; or at the end, whether it finished.
_Message = tuple[int, Metrics] | TrackedRun | bool


class _UnfinishedError(Exception):
    """Tells a tracker that the run did not reach its end."""


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"tracking.to: {name} is not installed; install 'ray-rlhf[{name}]'")


@contextmanager
def tracking(
    names: Iterable[str], run: TrackedRun, journal: Journal, say: Callable[[str], None]
) -> Iterator[Log]:
    """Enter it before the journal goes back to a checkpoint, and log each step once it is there."""
    feed = _Feed(
        [_TrackerThread(name, journal, say) for name in dict.fromkeys(names)], run, journal
    )
    finished, seconds = False, _FLUSH_SECONDS
    try:
        yield feed.log
        finished = True
    except KeyboardInterrupt:
        seconds = _INTERRUPTED_SECONDS
        raise
    finally:
        feed.close(finished, seconds)


class _Feed:
    """Turns the steps, which repeat after a restart, into messages for the trackers' threads."""

    def __init__(self, threads: list["_TrackerThread"], run: TrackedRun, journal: Journal) -> None:
        self.threads, self.run, self.journal = threads, run, journal
        self.step = self._last_stored()
        self.sent: Metrics | None = None  # of that step; None until the trackers are open

    def log(self, step: int, metrics: Metrics) -> None:
        finite = new = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if self.sent is not None and step == self.step and self.sent.items() <= finite.items():
            # A run that stops early sends its last step again, evaluated.
            new = {name: value for name, value in finite.items() if name not in self.sent}
        elif self.sent is None or step <= self.step:
            self._open_at(step)
        if new:
            self._send((step, new))
        self.step, self.sent = step, finite

    def close(self, finished: bool, seconds: float) -> None:
        if (last := self._last_stored()) < self.step:  # it went back, and took no step from there
            self._open_at(last + 1)
        elif self.sent is None:
            return
        self._send(finished)
        for thread in self.threads:
            thread.wait(seconds)

    def _last_stored(self) -> int:
        return -1 if (last := self.journal.last_step) is None else last

    def _open_at(self, step: int) -> None:
        self._send(replace(self.run, first_step=step, last_sent=self.step))

    def _send(self, message: _Message) -> None:
        for thread in self.threads:
            thread.send(message)


class _TrackerThread:
    def __init__(self, name: str, journal: Journal, say: Callable[[str], None]) -> None:
        self.name, self.journal, self.say, self.failed = name, journal, say, False
        self.queue: Queue[_Message] = Queue()
        self.thread = threading.Thread(target=self._work, daemon=True)

    def send(self, message: _Message) -> None:
        if not self.thread.ident:  # start late, so that no thread imports while the learner does
            self.thread.start()
        if self.thread.is_alive():
            self.queue.put(message)

    def wait(self, seconds: float) -> None:
        self.thread.join(seconds)
        if self.thread.is_alive():
            self.say(f"The tracker {self.name} does not answer, so it may lack the last steps")

    def _work(self) -> None:
        message = self.queue.get()
        with self._reporting_errors():
            while isinstance(message, TrackedRun):
                message = self._track(message)

    def _track(self, run: TrackedRun) -> _Message:
        """Log steps until another kind of message comes, and return that."""
        run = replace(run, project=expand(run.project), name=expand(run.name))
        with suppress(_UnfinishedError), TRACKERS[self.name](run) as (log, last):
            missing = takewhile(
                lambda line: line[0] < run.first_step, self.journal.each_step(last + 1)
            )
            for line in missing:
                with self._reporting_errors():
                    log(*line)
            while isinstance(message := self.queue.get(), tuple):
                with self._reporting_errors():
                    log(*message)
            if message is not True:
                raise _UnfinishedError
        return message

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
