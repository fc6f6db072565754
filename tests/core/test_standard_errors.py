import math

import pytest

from ray_rlhf.core.standard_errors import paired_difference


def test_what_the_prompts_share_cancels():
    a, b = [101, 3, None, 52, 7], [100, 0, 4, 50, None]
    assert paired_difference(a, b) == pytest.approx((2, 1 / math.sqrt(3)))


def test_too_few_prompts_give_nan():
    mean, error = paired_difference([3, None], [1, 2])
    assert mean == 2 and math.isnan(error)
    assert all(map(math.isnan, paired_difference([None], [1])))
