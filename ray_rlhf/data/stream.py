"""The order of the rows. A step's rows follow from the seed and the step alone."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class Purpose(IntEnum):
    """Goes into each random seed after the run's own, so that no two uses share their numbers."""

    SPLIT = 1
    ORDER = 2
    SAMPLE = 3
    EVALUATE = 4
    MINIBATCH = 5
    DROPOUT = 6
    ROUNDING = 7


def rows_at(rows: Sequence[T], step: int, count: int, seed: int) -> list[T]:
    """The `count` rows of a step, counted from 1. Each pass over them has its own order."""
    places = (divmod(place, len(rows)) for place in range((step - 1) * count, step * count))
    return [rows[_order(len(rows), seed, lap)[index]] for lap, index in places]


def drawn(size: int, count: int, seed: int) -> set[int]:
    """At most `count` of the numbers below `size`."""
    return set(np.random.default_rng((seed, Purpose.SPLIT)).permutation(size)[:count].tolist())


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng((seed, Purpose.ORDER, lap)).permutation(size)
