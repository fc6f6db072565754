"""Balanced draws from a search space: a Latin hypercube whose columns are nearly independent.

Each setting is cut into strata, and the draws to come get those that were used least. Strata are
then swapped between the draws, for as long as that lowers the settings' distance correlations.
"""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import numpy as np

from ray_rlhf.sweeps.space import Range

Values = dict[str, Any]

_RESTARTS = 8
_WINDOW = 32  # a draw is planned with at most so many before it, and so many to come
_MOST_STRATA = 1024  # of a range
_ROUNDING = 1e-9


def balanced(
    space: dict[str, Range], tried: list[Values], total: int, random: np.random.Generator
) -> Iterator[Values]:
    """The points that bring those `tried` to a balanced `total`, and then random ones for ever.

    The points that were tried must lie in the space. Any of them may come again.
    """
    spans = list(space.values())
    sizes = [len(span.choice or ()) or int(min(span.size, total, _MOST_STRATA)) for span in spans]
    columns = list(zip(space, spans, sizes, strict=True))
    used = np.array(
        [[span.stratum(point[key], size) for point in tried] for key, span, size in columns], int
    )
    ahead = min(total - len(tried), _WINDOW)
    plans = [_plan(used, sizes, ahead, random) for _ in range(_RESTARTS)]
    _, best = min(plans, key=lambda plan: plan[0])
    for strata in chain(best.T, (random.integers(sizes) for _ in count())):
        yield {
            key: span.draw(int(stratum), size, random)
            for (key, span, size), stratum in zip(columns, strata, strict=True)
        }


def _plan(
    used: np.ndarray, sizes: list[int], ahead: int, random: np.random.Generator
) -> tuple[float, np.ndarray]:
    """A local optimum's cost, and its strata. Those are settings × draws, like `used`."""
    new = [_least_used(row, size, ahead, random) for row, size in zip(used, sizes, strict=True)]
    strata = np.hstack([used[:, -_WINDOW:], new])
    settings, first = len(strata), strata.shape[1] - ahead
    distances = np.array([_centred_distances(row) for row in strata])
    equal = (strata[:, :, None] == strata[:, None, :]).astype(float)
    repeat = settings**2  # a repeated point costs more than all correlations together
    improved = True
    while improved:
        improved = False
        for own in range(settings):
            others_equal = equal.sum(0) - equal[own] == settings - 1
            change = _swap_changes(distances[own], distances.sum(0) - distances[own])
            change += repeat * _swap_changes(equal[own], others_equal.astype(float))
            change = change[first:, first:]
            if change.min() < -_ROUNDING:
                pair = first + np.argwhere(change < change.min() + _ROUNDING / 2)[0]
                strata[own, pair], improved = strata[own, pair[::-1]], True
                for matrix in distances[own], equal[own], distances[own].T, equal[own].T:
                    matrix[pair] = matrix[pair[::-1]]
    correlations = ((distances.sum(0) ** 2).sum() - (distances**2).sum()) / 2
    cost = correlations + repeat * equal.prod(0).sum()
    return round(cost, 6), strata[:, first + random.permutation(ahead)]


def _least_used(used: np.ndarray, size: int, ahead: int, random: np.random.Generator) -> np.ndarray:
    uses = np.bincount(used, minlength=size) + random.random(size)  # the fraction breaks ties
    chosen = []
    for _ in range(ahead):
        chosen.append(uses.argmin())
        uses[chosen[-1]] += 1
    return random.permutation(chosen)


def _centred_distances(strata: np.ndarray) -> np.ndarray:
    """The inner product of two of these is the square of their distance correlation."""
    distances = np.abs(strata[:, None] - strata[None, :])
    centred = distances - distances.mean(0) - distances.mean(1)[:, None] + distances.mean()
    return centred / (np.linalg.norm(centred) or 1)


def _swap_changes(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """How the inner product of two symmetric matrices changes, if `own` swaps draws i and j."""

    def contrast(matrix: np.ndarray) -> np.ndarray:
        return matrix.diagonal()[:, None] + matrix.diagonal() - matrix - matrix.T

    return contrast(own) * contrast(others) - 2 * contrast(own @ others)
