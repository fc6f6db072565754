"""What a reward is given, and what it must provide."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeVar

from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    step: int
    # A reward may put numbers here; each list's mean is reported beside its score.
    measures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def columns(self) -> dict[str, list[Any]]:
        """A `Trainer` may score samples of rows that have different columns."""
        rows = [sample.prompt.columns for sample in self.samples]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}

    @property
    def images(self) -> list[Images]:
        return [sample.prompt.images for sample in self.samples]

    def converted_images(self, convert: Callable[[Image], T]) -> list[list[T]]:
        """Each sample's images. One that several samples have is converted once."""
        once = cache(convert)
        return [list(map(once, images)) for images in self.images]


class Reward(Protocol):
    def __call__(self, batch: Batch) -> Any:
        """A number, None or `Failed` for each sample. The scorer checks that it is so."""
