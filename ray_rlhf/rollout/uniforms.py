"""A sample's random numbers: one for each token that it writes."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

_FEWEST = 256


@dataclass(eq=False)
class Uniforms:
    """Indexed like an endless array. They follow from the seed alone, and are drawn when read."""

    seed: int | tuple[int, ...]
    skipped: int = 0
    drawn: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __getitem__(self, index: int | np.ndarray) -> Any:
        index = index + self.skipped
        try:
            return self.drawn[index]
        except IndexError:  # a longer draw starts with the same numbers
            count = max(2 * int(np.max(index)), _FEWEST)
            self.drawn = np.random.default_rng(self.seed).random(count)
            return self.drawn[index]

    def after(self, count: int) -> Self:
        return replace(self, skipped=self.skipped + count)
