"""Restarts inside a user's own loop, which cannot be wound back as `train`'s can."""

from collections.abc import Callable
from typing import TypeVar

from ray_rlhf.core.errors import WorkerLost
from ray_rlhf.core.records import Metrics
from ray_rlhf.driver.controller import Controller

T = TypeVar("T")


class Replay:
    """Keeps the steps since the latest checkpoint, and takes them again on new workers.

    So after a lost worker, or a step that failed half-way, the weights are again those of `step`.
    """

    def __init__(self, run: Controller, on_restart: Callable[[], None]) -> None:
        self.run, self.step, self.on_restart = run, run.step, on_restart
        self.updates: dict[int, Callable[[], Metrics]] = {}  # by step

    def attempt(self, work: Callable[[], T]) -> T:
        """Do the work on workers that are at `step`, and again if they are lost meanwhile."""
        while True:
            try:
                self._catch_up()
                return work()
            except WorkerLost as error:
                self.run.recover(error)

    def take_step(self, update: Callable[[], Metrics]) -> Metrics:
        metrics = self.attempt(update)
        self.step += 1
        self.updates[self.step] = update
        return metrics

    def save(self) -> None:
        self.attempt(self.run.save)
        self.updates.clear()

    def _catch_up(self) -> None:
        run = self.run
        if not run.sound:
            self.on_restart()
            run.start()
            if run.step < self.step:
                run.say(f"Taking steps {run.step + 1} to {self.step} again, on the same samples")
        while run.step < self.step:
            self.updates[run.step + 1]()
