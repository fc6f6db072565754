"""The endless stream of prompts. A step's prompts follow from the seed and the step alone."""

from enum import IntEnum
from functools import lru_cache

import numpy as np

from ray_rlhf.records import Prompt


class Purpose(IntEnum):
    """Goes into each random seed after the run's own, so that no two uses share their numbers."""

    SPLIT = 1
    ORDER = 2
    SAMPLE = 3
    EVALUATE = 4
    MINIBATCH = 5


def prompts_at(prompts: list[Prompt], step: int, count: int, seed: int) -> list[Prompt]:
    """The `count` prompts of a step, counted from 1. Each pass over them has its own order."""
    places = (divmod(place, len(prompts)) for place in range((step - 1) * count, step * count))
    return [prompts[_order(len(prompts), seed, lap)[index]] for lap, index in places]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng((seed, Purpose.ORDER, lap)).permutation(size)
