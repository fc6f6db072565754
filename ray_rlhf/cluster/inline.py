"""Hosting a run in this process, with no Ray."""

from collections.abc import Generator

from ray_rlhf import hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.records import Request, Response, Sample, Scores, StepResult, Weights
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.sampler import Sampler
from ray_rlhf.training import loop
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.workers import Workers


class InlineWorkers(Workers):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config

    def load(self) -> None:
        self.scorer, self.sampler = Scorer(self.config), Sampler(self.config)

    def sample_chunks(self, weights: Weights, requests: list[Request]) -> list[list[Response]]:
        return [self.sampler.sample(weights, request) for request in requests]

    def score_chunks(self, chunks: list[list[Sample]], step: int, evaluating: bool) -> list[Scores]:
        return [self.scorer.score(chunk, step, evaluating) for chunk in chunks]


class InlineHost:
    def resolve(self, plan: Plan) -> Plan:
        found = hardware.probe()
        return plan.resolved(found, gpus=int(found.cuda))

    def run(self, plan: Plan, folder: RunFolder) -> Generator[StepResult, None, None]:
        yield from loop.run(plan, InlineWorkers(plan.config), folder)
