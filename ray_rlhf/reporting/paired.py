"""Comparing two evaluations on the same prompts."""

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
