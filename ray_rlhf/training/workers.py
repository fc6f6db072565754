"""The loop's view of the sampler and the scorer: work goes out in fixed chunks, in order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.records import Prompt, Request, Response, Sample, Scores, Weights

T = TypeVar("T")


class Sampling(ABC):
    """A subclass says where a chunk runs. The chunks themselves never depend on which is free."""

    def __init__(self, config: Config) -> None:
        self.chunk_size = chosen(config.rollout.chunk_size)
        self.cache_bytes = chosen(config.rollout.cache_gb) * 2**30
        self.samplers = chosen(config.rollout.workers) or chosen(config.learner.workers)

    @abstractmethod
    def sample_chunks(self, weights: Weights, requests: list[Request]) -> list[list[Response]]: ...

    def sample(
        self, weights: Weights, prompts: list[Prompt], seed: tuple[int, ...], temperature: float
    ) -> list[Sample]:
        """A response to each prompt, drawn with `seed` and the prompt's place in the list."""
        size = min(self.chunk_size, math.ceil(len(prompts) / self.samplers))
        requests = [
            Request(
                prompts=[prompts[index].ids for index in chunk],
                seeds=[(*seed, index) for index in chunk],
                temperature=temperature,
                cache_bytes=int(self.cache_bytes * len(chunk) / len(prompts)),
            )
            for chunk in _chunks(range(len(prompts)), size)
        ]
        responses = [one for chunk in self.sample_chunks(weights, requests) for one in chunk]
        return [Sample(*pair) for pair in zip(prompts, responses, strict=True)]


class Workers(Sampling):
    @abstractmethod
    def load(self) -> None:
        """Return once the sampler and the scorer are ready."""

    @abstractmethod
    def score_chunks(
        self, chunks: list[list[Sample]], step: int, evaluating: bool
    ) -> list[Scores]: ...

    def score(self, samples: list[Sample], step: int, evaluating: bool = False) -> Scores:
        """A reward sees the same chunks however many workers there are."""
        light = [replace(s, response=replace(s.response, trunk=None)) for s in samples]
        joined = Scores([], {}, {})
        for scores in self.score_chunks(_chunks(light, self.chunk_size), step, evaluating):
            joined.total.extend(scores.total)
            for name, values in scores.by_reward.items():
                joined.by_reward.setdefault(name, []).extend(values)
            for name, measured in scores.measures.items():
                joined.measures.setdefault(name, []).extend(measured)
        return joined


def _chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[at : at + size]) for at in range(0, len(items), size)]
