"""The sampler and the scorer as Ray actors, and the learner's handle on them."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import ray

from ray_rlhf import notices
from ray_rlhf.cluster.process import Assignment, Seat
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RewardError, RunError, first_line
from ray_rlhf.importing import hurried
from ray_rlhf.records import Finished, Notice, Request, Sample, Scores, Weights
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.training.workers import Workers

_GRACE_SECONDS = 10
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)
_ROLES = {
    "rollout": "ray_rlhf.rollout.sampler:NativeSampler",
    "scorer": "ray_rlhf.rewards.scorer:Scorer",
}


class RoleActor:
    """Holds one plain object. It is built in a call, since a constructor's error loses its type.

    Ray starts it again when it dies. It keeps nothing that matters: each call names its run
    and brings its weights.
    """

    def __init__(self, seat: Seat, role: str) -> None:
        self.seat, self.role = seat, role
        self.number = 0
        self.held: Any = None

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

    def sample(
        self, run: Assignment, weights: Weights, request: Request, size: int
    ) -> Iterator[Finished]:
        self.load(run)
        self.held.load(weights)
        for chunk in in_chunks(self.held, request, size):
            _pass_notices_on(run)
            yield chunk

    def score(self, run: Assignment, *arguments: Any) -> Scores:
        self.load(run)
        scores = self.held.score(*arguments)
        _pass_notices_on(run)
        return scores


class RayWorkers(Workers):
    def __init__(
        self, config: Config, actors: dict[str, list[Any]], runs: dict[str, Assignment]
    ) -> None:
        super().__init__(config)
        self.rewards, self.restarts = config.rewards, config.cluster.max_restarts
        self.actors, self.runs = actors, runs
        self.processes: dict[str, set[int]] = {}

    def load(self) -> None:
        for role in ("scorer", "rollout"):
            for index in range(len(self.actors[role])):
                self._wait_until_ready(role, index, self._load(role, index))

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        stored = ray.put(weights)
        return [self._sample(index, stored, one, size) for index, one in enumerate(requests)]

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        index = number % len(self.actors["scorer"])
        attempts = self._attempts("scorer", index, "score", chunk, step, evaluating)
        # The scorer keeps each reward's deadline itself, unless one is stuck in native code.
        seconds = sum(reward.timeout for reward in self.rewards) + _GRACE_SECONDS

        def wait() -> Scores:
            for call in attempts:
                try:
                    return _get(call, seconds)
                except _DEATHS as error:
                    death = error
                except ray.exceptions.GetTimeoutError:
                    names = " or ".join(f"'{reward.id}'" for reward in self.rewards)
                    message = f"the reward {names} gave no answer within its `timeout`"
                    raise RewardError(message) from None
            raise self._gave_up("scorer", death)

        return wait

    def _sample(self, index: int, *arguments: Any) -> Iterator[Finished]:
        """After a death the whole request is sampled again, so that every row rounds as before."""
        attempts = self._attempts("rollout", index, "sample", *arguments)

        def chunks() -> Iterator[Finished]:
            delivered = 0
            for stream in attempts:
                try:
                    for chunk in islice(map(_get, stream), delivered, None):
                        delivered += 1
                        yield chunk
                    return
                except _DEATHS as error:
                    death = error
            raise self._gave_up("rollout", death)

        return chunks()

    def _attempts(self, role: str, index: int, method: str, *arguments: Any) -> Iterator[Any]:
        """A call that starts now, and then its repeats. Each comes once its worker has loaded."""
        call, run = getattr(self.actors[role][index], method).remote, self.runs[role]
        loading, first = self._load(role, index), call(run, *arguments)

        def attempts() -> Iterator[Any]:
            died = self._wait_until_ready(role, index, loading)
            yield call(run, *arguments) if died else first
            for _ in range(self.restarts):
                self._wait_until_ready(role, index, self._load(role, index))
                yield call(run, *arguments)

        return attempts()

    def _load(self, role: str, index: int) -> Any:
        return self.actors[role][index].load.remote(self.runs[role])

    def _wait_until_ready(self, role: str, index: int, loading: Any) -> bool:
        """True if the worker died on the way."""
        for deaths in count():
            try:
                process = _get(loading)
                break
            except _DEATHS as error:
                if deaths >= self.restarts:
                    raise self._gave_up(role, error) from None
            # Calls fail for as long as a start takes, and that must count as one death.
            ready = self.actors[role][index].__ray_ready__.options(max_task_retries=-1)
            ray.wait([ready.remote()])
            loading = self._load(role, index)
        known = self.processes.setdefault(worker := f"{role}-{index}", {process})
        if process not in known:
            known.add(process)
            ray.get(self.runs[role].relay.put.remote(f"{worker} died, and has been started again"))
        return deaths > 0

    def _gave_up(self, role: str, death: Exception) -> RunError:
        return RunError(
            f"a {role} worker kept dying, beyond cluster.max_restarts ({self.restarts}); see its "
            f"log in logs/. {first_line(death)}"
        )


def _pass_notices_on(run: Assignment) -> None:
    for text in notices.take():
        ray.get(run.relay.put.remote(Notice(text)))


def _get(call: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RunError):
            raise error.cause from None
        raise
