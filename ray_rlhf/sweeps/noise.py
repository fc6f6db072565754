"""Whether one evaluation leads another by more than the noise of the held-out prompts."""

import math
from statistics import NormalDist
from typing import NamedTuple

from ray_rlhf.core.standard_errors import paired_difference
from ray_rlhf.sweeps.trial import Reading, Trial


class TrialReading(NamedTuple):
    trial: Trial
    reading: Reading

    @property
    def scores(self) -> list[float | None]:
        return self.trial.details.scores.get(self.reading.step, [])


def p_value(leader: TrialReading, other: TrialReading, sign: int) -> float | None:
    """The chance of so large a lead by noise alone, or None if nothing measures the noise.

    The test is one-sided, and paired where both were scored on the same prompts with the same
    seed. `sign` is 1 if more is better, and otherwise -1.
    """
    if (pairs := _count_pairs(leader, other)) > 1:
        lead, error = paired_difference(leader.scores, other.scores)
        return _upper_tail(sign * lead, error, pairs - 1)
    one, two = leader.reading, other.reading
    if one.value is None or two.value is None or one.stderr is None or two.stderr is None:
        return None
    return _upper_tail(sign * (one.value - two.value), math.hypot(one.stderr, two.stderr))


def _count_pairs(one: TrialReading, other: TrialReading) -> int:
    same = one.trial.details.held_out == other.trial.details.held_out
    if not same or len(one.scores) != len(other.scores):
        return 0
    return sum(None not in pair for pair in zip(one.scores, other.scores, strict=True))


def _upper_tail(lead: float, error: float, degrees: int | None = None) -> float:
    """Of Student's t with these degrees of freedom, or without them of the normal distribution."""
    if not error:
        return float(lead <= 0)
    z = lead / error
    if degrees:  # Wallace's approximation
        size = math.sqrt(degrees * math.log1p(z * z / degrees))
        z = math.copysign(size * (8 * degrees + 1) / (8 * degrees + 3), z)
    return NormalDist().cdf(-z)
