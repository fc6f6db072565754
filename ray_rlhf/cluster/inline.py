"""Every role in the driver's own process, without Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.cluster import Observer
from ray_rlhf.cluster.workers import Workers, build_rank, sampler_count
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.core import hardware, heap
from ray_rlhf.core.records import Finished, Request, Sample, Scores, Snapshot, Weights
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.policy import Policy
from ray_rlhf.planning.plan import Plan
from ray_rlhf.planning.sizing import fit_to_hardware
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.factory import build_sampler
from ray_rlhf.rollout.protocol import Sampler, in_chunks
from ray_rlhf.training.model_runner import ModelRunner
from ray_rlhf.training.rank import LearnerRank, ModelRank


class InlineWorkers(Workers):
    """Calls one rank, a sampler and a scorer directly. Without `sampler`, the rank samples."""

    def __init__(
        self, config: Config, rank: ModelRank, sampler: Callable[[], Sampler] | None
    ) -> None:
        super().__init__(ranks=1, samplers=int(sampler is not None))
        self.config, self.rank, self._build_sampler = config, rank, sampler

    @classmethod
    def of_model(
        cls, config: Config, model: AdapterModel, offline: OfflineAlgorithm | None = None
    ) -> Self:
        """To evaluate a model or sample from it, where nothing learns."""
        sampler = None
        if isinstance(model, Policy):
            sampler = partial(build_sampler, sampler_spec(config), None, model)
        return cls(config, ModelRank(ModelRunner(model, model), offline), sampler)

    @cached_property
    def sampler(self) -> Sampler:
        assert self._build_sampler
        return self._build_sampler()

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.config)

    @property
    def sound(self) -> bool:
        return self.rank.sound

    def load(self) -> None:
        if "rollout" in self.config.roles:
            _ = self.scorer, self.ranks_sample or self.sampler

    def add_trial(self, number: int, plan: Plan, start: Snapshot | None) -> Workers:
        assert isinstance(self.rank, LearnerRank)
        heap.release_unused()
        scorer = Scorer(plan.config)
        rank = build_rank(plan.config, plan.learner_options, start, in_batch=True)
        self.rank.add_trial(number, rank)
        return _InlineTrial(plan.config, rank, scorer, partial(self.rank.remove_trial, number))

    def close(self, clean: bool = True) -> None:
        if "sampler" in vars(self):
            self.sampler.close()
        if isinstance(self.rank, LearnerRank):
            self.rank.close()

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        return partial(self.scorer.score, chunk, step, evaluating)

    def _serve(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
        return self.rank.serve(method, arguments)

    def _export_weights(self, version: Any) -> Weights:
        return self.call(type(self.rank).weights, version)

    def _start_samplers(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        self.sampler.load(weights)
        return [in_chunks(self.sampler, request, size) for request in requests]


class _InlineTrial(InlineWorkers):
    def __init__(
        self, config: Config, rank: LearnerRank, scorer: Scorer, remove: Callable[[], None]
    ) -> None:
        super().__init__(config, rank, None)
        self.scorer, self.remove = scorer, remove

    def close(self, clean: bool = True) -> None:
        self.remove()


class InlineExecutor:
    def resolve(self, plan: Plan, check: Callable[[], None]) -> Plan:
        found = hardware.probe()
        if found.threads < torch.get_num_threads():  # torch ignores a container's quota
            torch.set_num_threads(found.threads)
        self.hardware, self.gpus = found, int(found.cuda)
        return fit_to_hardware(plan, found, self.gpus)

    def start(
        self, plan: Plan, start: Snapshot | None, logs: Path, observer: Observer
    ) -> InlineWorkers:
        heap.release_unused()
        config = plan.config
        rank = build_rank(config, plan.learner_options, start)
        sampler = partial(build_sampler, sampler_spec(config), logs / "vllm.log")
        workers = InlineWorkers(config, rank, sampler if sampler_count(config) else None)
        with ExitStack() as undo:
            undo.callback(workers.close)
            workers.load()
            undo.pop_all()
        return workers

    def release(self, last: bool = False) -> None:
        """There are no processes to end."""
