"""What a reward is given, and what it must provide."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Protocol

from ray_rlhf.core.records import Sample


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    step: int
    # A reward may put numbers here; each list's mean is reported beside its score.
    measures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def columns(self) -> dict[str, list[Any]]:
        names = self.samples[0].prompt.columns
        return {name: [sample.prompt.columns[name] for sample in self.samples] for name in names}


class Reward(Protocol):
    def __call__(self, batch: Batch) -> Any:
        """A number, None or `Failed` for each sample. The scorer checks that it is so."""
