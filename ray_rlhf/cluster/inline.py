"""The `Host` that runs every role in this process, without Ray."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

import torch

from ray_rlhf import hardware, heap
from ray_rlhf.cluster.sizing import fit_to_hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Command, Event, Finished, Request, Sample, Scores, Snapshot, Weights
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.factory import build_sampler
from ray_rlhf.rollout.protocol import Sampler, in_chunks
from ray_rlhf.training.plan import Plan


class InlineWorkers:
    """The `Workers` that call a sampler and a scorer directly."""

    def __init__(
        self, config: Config, policy: Policy | None = None, log: Path | None = None
    ) -> None:
        """The sampler shares `policy` if one is given, and otherwise loads its own."""
        self.config, self.policy, self.log, self.sampler_count = config, policy, log, 1

    @cached_property
    def sampler(self) -> Sampler:
        return build_sampler(sampler_spec(self.config), self.log, self.policy)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.config)

    def load(self) -> None:
        if "rollout" in self.config.roles:
            _ = self.scorer, self.config.rollout.workers and self.sampler

    def close(self) -> None:
        if "sampler" in vars(self):
            self.sampler.close()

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
    def resolve(self, plan: Plan, next_command: Callable[[], Command]) -> Plan:
        found = hardware.probe()
        if found.threads < torch.get_num_threads():  # torch ignores a container's quota
            torch.set_num_threads(found.threads)
        return fit_to_hardware(plan, found, gpus=int(found.cuda))

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, next_command: Callable[[], Command]
    ) -> Generator[Event, None, None]:
        from ray_rlhf.training import loop  # DeepSpeed is slow to load, and only training needs it

        heap.release_unused()
        with closing(InlineWorkers(plan.config, log=folder / "logs/vllm.log")) as workers:
            yield from loop.run(plan, workers, start, next_command)

    def release(self, last: bool = False) -> None:
        """There are no workers to end."""
