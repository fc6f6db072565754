"""Ordering scored samples. With staleness they are made beside learning, in the order asked."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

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
    speed: Metrics


class _Sampled(NamedTuple):
    samples: list[Sample]
    scoring: list[Callable[[], Scores]]  # each waits for one chunk's scores
    speed: Metrics


class Pending(NamedTuple):
    """Each is None on a rank that has no part in it."""

    sampled: Future[_Sampled] | None
    scored: Future[Scored] | None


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
    ) -> Pending:
        """Every evaluation uses the same random numbers, so only the model differs."""
        seed: tuple[int, ...] = (self.config.seed, Purpose.SAMPLE, step)
        temperature = self.config.rollout.temperature
        if evaluating:
            seed = (self.config.eval_seed, Purpose.EVALUATE)
            temperature = chosen(self.config.eval.temperature)

        def sample() -> _Sampled:
            began, samples, steps = perf_counter(), list[Sample](), 0
            scoring: list[Callable[[], Scores]] = []
            size, source = self.workers.chunk_size, self.own or self.workers
            for finished, taken in source.sample(weights, prompts, seed, temperature):
                samples, steps = samples + finished, steps + taken
                # A reward sees the same chunks however many workers there are.
                ready = len(samples) if len(samples) == len(prompts) else len(samples) + 1 - size
                for at in range(len(scoring) * size, ready, size) if self.ranks.first else ():
                    chunk = _without_trunks(samples[at : at + size])
                    scoring.append(self.workers.start_scoring(chunk, at // size, step, evaluating))
            seconds, tokens = perf_counter() - began, sum(len(one.response.ids) for one in samples)
            speed = {"rollout/tokens_per_second": tokens / seconds, "rollout/decode_steps": steps}
            return _Sampled(samples, scoring, {"time/rollout": seconds, **speed})

        def score() -> Scored:
            assert sampled
            (samples, scoring, speed), began = sampled.result(), perf_counter()
            scores = _joined([wait() for wait in scoring])
            speed = speed | {"time/reward": perf_counter() - began}
            return Scored(_without_trunks(samples), scores, weights.version, speed)

        sampled = self.sampling.submit(sample) if self.ranks.first or self.own else None
        return Pending(sampled, self.scoring.submit(score) if self.ranks.first else None)

    def collect(self, order: Pending) -> Scored:
        """Trunk outputs are not broadcast: a rank has only those that it received or computed."""
        scored = self.ranks.from_first(lambda: order.scored and order.scored.result())
        assert scored
        return replace(scored, samples=order.sampled.result().samples) if order.sampled else scored

    def close(self) -> None:
        for lane in (self.sampling, self.scoring):
            lane.shutdown(wait=False, cancel_futures=True)


def _without_trunks(samples: list[Sample]) -> list[Sample]:
    return [sample.with_trunk(None) for sample in samples]


def _joined(chunks: list[Scores]) -> Scores:
    joined = Scores([], {}, {})
    for scores in chunks:
        joined.total.extend(scores.total)
        for name, values in scores.by_reward.items():
            joined.by_reward.setdefault(name, []).extend(values)
        for name, measured in scores.measures.items():
            joined.measures.setdefault(name, []).extend(measured)
    return joined
