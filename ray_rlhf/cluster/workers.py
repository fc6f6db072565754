"""A run's workers as the driver sees them, whether they are on Ray or in its own process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import count
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import LearnerOptions, learner_spec, sampler_spec
from ray_rlhf.core.records import Finished, Held, Request, Sample, Scores, Snapshot, Trials, Weights
from ray_rlhf.planning.plan import Plan
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.rank import LearnerRank, Trunks, reporting_out_of_memory
from ray_rlhf.training.state import State

P = ParamSpec("P")
T = TypeVar("T")

_keys = count()


class Workers(ABC):
    """The learner's ranks, the samplers and the scorers.

    With no `samplers` of their own, each of the `ranks` samples on the weights that it trains.
    """

    def __init__(self, ranks: int, samplers: int) -> None:
        self.ranks_sample, self.sampler_count = not samplers, samplers or ranks
        self._held = WeakSet[Held]()  # those that some sample still refers to

    @property
    @abstractmethod
    def sound(self) -> bool:
        """False once the workers have to be started again."""

    @abstractmethod
    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        """Start scoring the step's chunk of this number. The function returned waits for it."""

    @abstractmethod
    def close(self, clean: bool = True) -> None:
        """End the run. If it ends `clean`, the processes can serve another."""

    @abstractmethod
    def add_trial(self, number: int, plan: Plan, start: Snapshot | None) -> "Workers":
        """Load another learner and scorer in the same processes, on the same frozen weights.

        The workers returned do not sample. Closing them leaves these as they were.
        """

    def clock(self) -> float:
        """Seconds, by which the run's steps are timed."""
        return perf_counter()

    def cancel(self) -> bool:
        """Make other threads' waits raise. Returns false if they cannot be interrupted."""
        return False

    def call(
        self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a method of `LearnerRank` on every rank, and return rank 0's result."""
        (result,) = self._serve(method, args)
        return result

    def stream(
        self, method: Callable[Concatenate[Any, P], Iterator[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[T]:
        """As `call`, for a method that yields."""
        return self._serve(method, args)

    def weights(self, version: int | Trials) -> Any:
        """What `start_sampling` needs to sample from this version. Only one thread may call it."""
        return version if self.ranks_sample else self._export_weights(version)

    def start_sampling(
        self, weights: Any, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        """Give each sampler one request. Each iterator yields its responses in chunks of `size`."""
        if not self.ranks_sample:
            return self._start_samplers(weights, requests, size)
        return [self._sample_in_ranks(weights, requests, size)] * len(requests)

    @abstractmethod
    def _serve(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]: ...

    @abstractmethod
    def _export_weights(self, version: Any) -> Weights | Any: ...

    @abstractmethod
    def _start_samplers(
        self, weights: Any, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]: ...

    def _sample_in_ranks(
        self, version: int | Trials, requests: list[Request], size: int
    ) -> Iterator[Finished]:
        live, held, first = [other.key for other in self._held], Held(next(_keys)), 0
        self._held.add(held)
        for chunk in self.stream(LearnerRank.sample, version, requests, size, held.key, live):
            yield chunk.with_trunks_in(held, first)
            first += len(chunk.responses)


def build_rank(
    config: Config,
    options: LearnerOptions,
    start: Snapshot | None,
    ranks: Ranks = SINGLE_RANK,
    fetch: Callable[[Any], Trunks] | None = None,
    in_batch: bool = False,
) -> LearnerRank:
    """Load the learner. A batch's trial has no sampler."""
    from ray_rlhf.training.learner import Learner  # DeepSpeed is slow to load

    with reporting_out_of_memory():
        learner = Learner(learner_spec(config, options), ranks, State.of(start) if start else None)
        rank = LearnerRank(
            learner, lambda: NativeSampler(sampler_spec(config), learner.policy), fetch
        )
        if "rollout" in config.roles and not (config.rollout.workers or in_batch):
            _ = rank.sampler
    return rank


def sampler_count(config: Config) -> int:
    """Of those that are not the learner's ranks."""
    return int(config.rollout.workers) if "rollout" in config.roles else 0
