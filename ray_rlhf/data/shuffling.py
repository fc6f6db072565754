"""Shuffling the rows. A step's rows depend only on the seed and the step's number."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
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
    REFILL_ORDER = 8
    REFILL_SAMPLE = 9


def rows_at(
    rows: Sequence[T], step: int, count: int, seed: int, purpose: Purpose = Purpose.ORDER
) -> list[T]:
    """The `count` rows of a step. Steps count from 1, and each epoch is shuffled anew."""
    positions = range((step - 1) * count, step * count)
    return [rows[_shuffled(len(rows), at, (seed, purpose))] for at in positions]


def mixed_rows_at(
    sizes: list[int],
    weights: list[float],
    step: int,
    count: int,
    seed: int,
    purpose: Purpose = Purpose.ORDER,
) -> list[int]:
    """The same for data sets of these sizes that lie one after another, mixed by weight.

    The k-th row drawn from a set is due at (k + 1/2) / weight, and rows are taken as they fall due.
    So any stretch of the run has close to the exact shares, and each set has epochs of its own.
    """
    first, starts = (step - 1) * count, [0, *accumulate(sizes)]
    sets = [number for number, weight in enumerate(weights) if weight]
    # No set is further than this below its share of the rows before this step.
    taken = [max(int(first * weight / sum(weights)) - len(sets), 0) for weight in weights]
    rows = []
    for _ in range(first + count - sum(taken)):
        due = min(sets, key=lambda number: (taken[number] + 0.5) / weights[number])
        rows.append((due, taken[due]))
        taken[due] += 1
    return [starts[n] + _shuffled(sizes[n], at, (seed, purpose, n + 1)) for n, at in rows[-count:]]


def drawn(size: int, count: int, seed: int) -> set[int]:
    """A seeded random choice of at most `count` numbers below `size`."""
    return set(draw_order(size, seed)[:count])


def draw_order(size: int, seed: int) -> list[int]:
    """The numbers below `size`, in the order in which `drawn` takes them."""
    return np.random.default_rng((seed, Purpose.SPLIT)).permutation(size).tolist()


def _shuffled(size: int, position: int, seed: tuple[int, ...]) -> int:
    epoch, index = divmod(position, size)
    return int(_permutation(size, (*seed[:2], epoch, *seed[2:]))[index])


@lru_cache(maxsize=32)
def _permutation(size: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
