"""What the training loop needs of a sampler, whichever engine is behind it."""

from collections.abc import Iterator
from typing import Any, Protocol

from ray_rlhf.core.records import Finished, Request, Response, Weights


class Sampler(Protocol):
    def load(self, weights: Weights | Any) -> None:
        """Sample with this version of the adapter from now on. Ours also takes `TrialWeights`."""

    def generate(self, request: Request) -> Iterator[Finished]:
        """One response to each prompt, reported as rows finish."""

    def close(self) -> None:
        """End the processes that it started."""


def in_chunks(sampler: Sampler, request: Request, size: int) -> Iterator[Finished]:
    """Yield the responses in their prompts' order, in chunks of `size`, as each is complete."""
    waiting: dict[int, Response] = {}
    start, steps, total = 0, 0, len(request.prompts)
    for finished in sampler.generate(request):
        waiting |= finished.responses
        steps += finished.decode_steps
        while (chunk := range(start, min(start + size, total))) and waiting.keys() >= set(chunk):
            yield Finished({index: waiting.pop(index) for index in chunk}, steps)
            start, steps = chunk.stop, 0
