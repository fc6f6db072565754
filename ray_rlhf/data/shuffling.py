"""Shuffling the rows. A step's rows depend only on the seed and the step's number."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class Purpose(IntEnum):
    """Part of every random seed, so that no two uses get the same numbers."""

    SPLIT = 1
    ORDER = 2
    SAMPLE = 3
    EVALUATE = 4
    MINIBATCH = 5
    DROPOUT = 6
    ROUNDING = 7


def rows_at(rows: Sequence[T], step: int, count: int, seed: int) -> list[T]:
    """The `count` rows of a step. Steps count from 1, and each epoch is shuffled anew."""
    positions = (divmod(at, len(rows)) for at in range((step - 1) * count, step * count))
    return [rows[_permutation(len(rows), seed, epoch)[index]] for epoch, index in positions]


def drawn(size: int, count: int, seed: int) -> set[int]:
    """A seeded random choice of at most `count` numbers below `size`."""
    return set(np.random.default_rng((seed, Purpose.SPLIT)).permutation(size)[:count].tolist())


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, Purpose.ORDER, epoch)).permutation(size)
