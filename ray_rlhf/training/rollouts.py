"""Ordering scored samples. With staleness they are made beside learning, in the order asked."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.data.stream import Purpose
from ray_rlhf.records import Metrics, Prompt, Sample, Scores, Weights
from ray_rlhf.training.ranks import ALONE, Ranks
from ray_rlhf.training.workers import Sampling, Workers


@dataclass(frozen=True)
class Scored:
    samples: list[Sample]
    scores: Scores
    version: int  # of the weights that drew them
    seconds: Metrics


class _AtOnce(Executor):
    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call(*args, **kwargs))
        return future


class Rollouts:
    """The first rank talks to the workers. All ranks sample together where there are none."""

    def __init__(
        self, config: Config, workers: Workers, ranks: Ranks = ALONE, own: Sampling | None = None
    ) -> None:
        self.config, self.workers, self.ranks, self.own = config, workers, ranks, own
        ahead = config.online and config.rollout.max_staleness > 0
        self.sampling = ThreadPoolExecutor(1) if ahead and not own else _AtOnce()
        self.scoring = ThreadPoolExecutor(1) if ahead else _AtOnce()

    def order(
        self, weights: Weights, prompts: list[Prompt], step: int, evaluating: bool = False
    ) -> Future[Scored]:
        """Every evaluation uses the same random numbers, so only the model differs."""
        seed: tuple[int, ...] = (self.config.seed, Purpose.SAMPLE, step)
        temperature = self.config.rollout.temperature
        if evaluating:
            seed = (self.config.eval_seed, Purpose.EVALUATE)
            temperature = chosen(self.config.eval.temperature)

        def sample() -> tuple[list[Sample], float]:
            began = perf_counter()
            samples = (self.own or self.workers).sample(weights, prompts, seed, temperature)
            return samples, perf_counter() - began

        def score() -> Scored:
            (samples, seconds), began = sampled.result(), perf_counter()
            scores = self.workers.score(samples, step, evaluating)
            times = {"time/rollout": seconds, "time/reward": perf_counter() - began}
            return Scored(samples, scores, weights.version, times)

        if self.ranks.first or self.own:
            sampled = self.sampling.submit(sample)
        return self.scoring.submit(score) if self.ranks.first else Future()

    def collect(self, order: Future[Scored]) -> Scored:
        return self.ranks.from_first(order.result)

    def close(self) -> None:
        for lane in (self.sampling, self.scoring):
            lane.shutdown(wait=False, cancel_futures=True)
