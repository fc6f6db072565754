"""The sampler and the scorer as Ray actors, and the learner's handle on them."""

import math
import os
import pkgutil
from itertools import count
from typing import Any

import ray

from ray_rlhf.cluster.process import Assignment, Seat
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RewardError, RunError, first_line
from ray_rlhf.importing import hurried
from ray_rlhf.records import Request, Response, Sample, Scores, Weights
from ray_rlhf.training.workers import Workers

_GRACE_SECONDS = 10
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)
_ROLES = {"rollout": "ray_rlhf.rollout.sampler:Sampler", "scorer": "ray_rlhf.rewards.scorer:Scorer"}


class RoleActor:
    """Holds one plain object. It is built in a call, since a constructor's error loses its type.

    Ray starts it again when it dies. It keeps nothing that matters: each call names its run
    and brings its weights.
    """

    def __init__(self, seat: Seat, role: str) -> None:
        self.seat, self.role = seat, role
        self.number, self.held = 0, None

    def load(self, run: Assignment) -> int:
        if run.number < self.number:
            raise RunError("a run that has ended asked for more samples")
        if run.number > self.number or self.held is None:
            self.number, self.held = run.number, None
            self.seat.take(run.logs)
            config, inputs = ray.get(run.settings)
            with hurried():
                kind = pkgutil.resolve_name(_ROLES[self.role])
                self.held = kind(inputs.carried(config, run.relay))
        return os.getpid()

    def call(self, run: Assignment, method: str, *args: Any) -> Any:
        self.load(run)
        return getattr(self.held, method)(*args)


class RayWorkers(Workers):
    def __init__(
        self, config: Config, actors: dict[str, list[Any]], runs: dict[str, Assignment]
    ) -> None:
        super().__init__(config)
        self.rewards, self.restarts = config.rewards, config.cluster.max_restarts
        self.actors, self.runs = actors, runs
        self.processes: dict[str, int] = {}

    def load(self) -> None:
        for role in ("scorer", "rollout"):
            self._wait_until_ready(role)

    def sample_chunks(self, weights: Weights, requests: list[Request]) -> list[list[Response]]:
        stored = ray.put(weights)
        return self._spread("rollout", [("sample", stored, request) for request in requests])

    def score_chunks(self, chunks: list[list[Sample]], step: int, evaluating: bool) -> list[Scores]:
        # The scorer keeps each reward's deadline itself, unless one is stuck in native code.
        turns = math.ceil(len(chunks) / len(self.actors["scorer"]))
        seconds = turns * sum(reward.timeout for reward in self.rewards) + _GRACE_SECONDS
        try:
            return self._spread("scorer", [("score", c, step, evaluating) for c in chunks], seconds)
        except ray.exceptions.GetTimeoutError:
            names = " or ".join(f"'{reward.id}'" for reward in self.rewards)
            raise RewardError(f"the reward {names} gave no answer within its `timeout`") from None

    def _spread(self, role: str, jobs: list[Any], seconds: float | None = None) -> list[Any]:
        """Each job's answer, in order. One whose worker dies is done again, whole."""
        actors, run, answers = self.actors[role], self.runs[role], {}
        for _ in range(self.restarts + 1):
            self._wait_until_ready(role)
            due = [number for number in range(len(jobs)) if number not in answers]
            calls = {n: actors[n % len(actors)].call.remote(run, *jobs[n]) for n in due}
            for number, call in calls.items():
                try:
                    answers[number] = _get(call, seconds)
                except _DEATHS as error:
                    death = error
            if len(answers) == len(jobs):
                return [answers[number] for number in range(len(jobs))]
        raise self._gave_up(role, death)

    def _wait_until_ready(self, role: str) -> None:
        run, actors = self.runs[role], self.actors[role]
        for index, call in enumerate([actor.load.remote(run) for actor in actors]):
            for deaths in count(1):
                try:
                    process = _get(call)
                    break
                except _DEATHS as error:
                    if deaths > self.restarts:
                        raise self._gave_up(role, error) from None
                # Calls fail for as long as a start takes, and that must count as one death.
                ray.wait([actors[index].__ray_ready__.options(max_task_retries=-1).remote()])
                call = actors[index].load.remote(run)
            if self.processes.get(worker := f"{role}-{index}", process) != process:
                ray.get(run.relay.put.remote(f"{worker} died, and has been started again"))
            self.processes[worker] = process

    def _gave_up(self, role: str, death: Exception) -> RunError:
        return RunError(
            f"a {role} worker kept dying, beyond cluster.max_restarts ({self.restarts}); see its "
            f"log in logs/. {first_line(death)}"
        )


def _get(call: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RunError):
            raise error.cause from None
        raise
