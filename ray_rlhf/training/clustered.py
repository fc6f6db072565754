"""Means over tokens, where the tokens of one sequence are not independent."""

import math
from statistics import fmean


def scores_by_row(clusters: list[tuple[float, int]]) -> list[float | None]:
    """Each sequence's sum over the mean token count, so that their mean is the mean over tokens."""
    size = fmean(count for _, count in clusters)
    return [total / size if size and math.isfinite(total) else None for total, _ in clusters]


def clustered_stderr(clusters: list[tuple[float, int]]) -> float:
    """The standard error of a mean over tokens, given each sequence's sum and its token count.

    Sequences are independent, but the tokens within one are not.
    """
    size = sum(count for _, count in clusters)
    mean = sum(total for total, _ in clusters) / size
    return sum((total - count * mean) ** 2 for total, count in clusters) ** 0.5 / size
