"""The loop's view of the samplers and the scorers: work goes out in fixed chunks, in order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.records import Finished, Prompt, Request, Sample, Scores, Weights


class Sampling(ABC):
    """A subclass says where a request runs. The requests never depend on which sampler is free."""

    def __init__(self, config: Config) -> None:
        self.chunk_size = chosen(config.rollout.chunk_size)
        self.cache_bytes = chosen(config.rollout.cache_gb) * 2**30
        self.samplers = chosen(config.rollout.workers) or chosen(config.learner.workers)

    @abstractmethod
    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        """There is a request for each sampler. For each, its responses in chunks of `size`."""

    def sample(
        self, weights: Weights, prompts: list[Prompt], seed: tuple[int, ...], temperature: float
    ) -> Iterator[tuple[list[Sample], int]]:
        """The samples in order, some at a time as they finish, and the decode steps taken.

        Each is drawn with `seed` and its prompt's place in the list.
        """
        total = len(prompts)
        size = min(self.chunk_size, math.ceil(total / self.samplers))
        chunks = [range(at, min(at + size, total)) for at in range(0, total, size)]
        shares = [
            [index for chunk in chunks[sampler :: self.samplers] for index in chunk]
            for sampler in range(min(self.samplers, len(chunks)))
        ]
        requests = [
            Request(
                prompts=[prompts[index].ids for index in share],
                seeds=[(*seed, index) for index in share],
                temperature=temperature,
                cache_bytes=int(self.cache_bytes * len(share) / total),
            )
            for share in shares
        ]
        streams = self.start_sampling(weights, requests, size)
        for number, chunk in enumerate(chunks):
            finished = next(streams[number % self.samplers])
            pairs = zip(chunk, finished.responses.values(), strict=True)
            yield [Sample(prompts[index], one) for index, one in pairs], finished.decode_steps
        for stream in streams:  # so that each sampler cleans up
            next(stream, None)


class Workers(Sampling):
    @abstractmethod
    def load(self) -> None:
        """Return once the samplers and the scorers are ready."""

    @abstractmethod
    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        """`number` is the chunk's within its step. The function returned waits for the scores."""
