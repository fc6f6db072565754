"""The sampler and the scorer as Ray actors, and the learner's handle on them."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import cycle
from typing import Any

import ray

from ray_rlhf.cluster.process import Seat
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RewardError, RunError, first_line
from ray_rlhf.records import Request, Response, Sample, Scores, Weights
from ray_rlhf.training.workers import Workers

_GRACE_SECONDS = 10


class RoleActor:
    """Holds one plain object. It is built in a call, since a constructor's error loses its type."""

    def __init__(self, seat: Seat, build: Callable[[Config], Any], config: Config) -> None:
        seat.take()
        self._build = lambda: build(config)

    @cached_property
    def _role(self) -> Any:
        return self._build()

    def load(self) -> None:
        _ = self._role

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._role, method)(*args)


class RayWorkers(Workers):
    def __init__(self, config: Config, samplers: list[Any], scorers: list[Any]) -> None:
        super().__init__(config)
        self.rewards, self.samplers, self.scorers = config.rewards, samplers, scorers

    def sample_chunks(self, weights: Weights, requests: list[Request]) -> list[list[Response]]:
        stored = ray.put(weights)
        pairs = zip(cycle(self.samplers), requests, strict=False)
        return _get("rollout", [actor.call.remote("sample", stored, work) for actor, work in pairs])

    def score_chunks(self, chunks: list[list[Sample]], step: int, evaluating: bool) -> list[Scores]:
        pairs = zip(cycle(self.scorers), chunks, strict=False)
        calls = [actor.call.remote("score", chunk, step, evaluating) for actor, chunk in pairs]
        # The scorer keeps each reward's deadline itself, unless one is stuck in native code.
        turns = math.ceil(len(chunks) / len(self.scorers))
        seconds = turns * sum(reward.timeout for reward in self.rewards) + _GRACE_SECONDS
        try:
            return _get("scorer", calls, seconds)
        except ray.exceptions.GetTimeoutError:
            names = " or ".join(f"'{reward.id}'" for reward in self.rewards)
            raise RewardError(f"the reward {names} gave no answer within its `timeout`") from None

    def load(self) -> None:
        for role, actors in (("scorer", self.scorers), ("rollout", self.samplers)):
            _get(role, [actor.load.remote() for actor in actors])


def _get(role: str, calls: list[Any], timeout: float | None = None) -> list[Any]:
    try:
        return ray.get(calls, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RunError):
            raise error.cause from None
        raise
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise RunError(f"a {role} worker died; see its log in logs/. {first_line(error)}") from None
