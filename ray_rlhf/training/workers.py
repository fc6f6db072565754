"""What the training loop needs from the samplers and scorers, wherever they run."""

from collections.abc import Callable, Iterator
from typing import Protocol

from ray_rlhf.records import Finished, Request, Sample, Scores, Weights


class Samplers(Protocol):
    sampler_count: int

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        """Give each sampler one request. Each iterator yields its responses in chunks of `size`."""


class Workers(Samplers, Protocol):
    def load(self) -> None:
        """Return once the samplers and the scorers are ready."""

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        """Start scoring the step's chunk of this number. The function returned waits for it."""
