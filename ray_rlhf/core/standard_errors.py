"""The standard errors of evaluations: of a paired difference, and of a mean over tokens."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev


def paired_difference(a: Sequence[float | None], b: Sequence[float | None]) -> tuple[float, float]:
    """The mean of a - b and its standard error, over the prompts that both scored.

    The mean is NaN with no such prompt, and the standard error with fewer than two.
    """
    gaps = [x - y for x, y in zip(a, b, strict=True) if x is not None and y is not None]
    mean = fmean(gaps) if gaps else math.nan
    return mean, stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.nan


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
