"""Hosting a run in this process, with no Ray."""

from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from pathlib import Path

from ray_rlhf import hardware, heap
from ray_rlhf.cluster.sizing import sized
from ray_rlhf.config.settings import Config
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Finished, News, Order, Request, Sample, Scores, Snapshot, Weights
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.workers import Workers


class InlineWorkers(Workers):
    def __init__(self, config: Config, policy: Policy | None = None) -> None:
        """The sampler uses `policy`, or else loads its own."""
        super().__init__(config)
        self.config, self.policy, self.samplers = config, policy, 1

    @cached_property
    def sampler(self) -> NativeSampler:
        return NativeSampler(self.config, self.policy)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.config)

    def load(self) -> None:
        if "rollout" in self.config.roles:
            _ = self.scorer, self.config.rollout.workers and self.sampler

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        self.sampler.load(weights)
        return [in_chunks(self.sampler, request, size) for request in requests]

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        return partial(self.scorer.score, chunk, step, evaluating)


class InlineHost:
    def resolve(self, plan: Plan, ask: Callable[[], Order]) -> Plan:
        found = hardware.probe()
        return sized(plan, found, gpus=int(found.cuda))

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, ask: Callable[[], Order]
    ) -> Generator[News, None, None]:
        from ray_rlhf.training import loop  # DeepSpeed is slow to load, and only training needs it

        heap.tidy()
        yield from loop.run(plan, InlineWorkers(plan.config), start, ask)

    def release(self, last: bool = False) -> None:
        """It holds nothing between runs."""
