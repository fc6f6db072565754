import pytest

from ray_rlhf.config.specs import ScheduleSpec
from ray_rlhf.training.lr_schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [3, 6, 6, 6, 6, 6]),
        ("linear", [3, 6, 6, 4, 2, 2]),
        ("cosine", [3, 6, 6, 4.5, 1.5, 1.5]),
    ],
)
def test_warm_up_and_decay(schedule, expected):
    spec = ScheduleSpec(peak=6, steps=5, shape=schedule, warmup=2)
    assert [learning_rate(spec, step) for step in range(1, 7)] == pytest.approx(expected)


def test_a_warm_up_below_1_is_a_share_of_the_steps():
    spec = ScheduleSpec(peak=3, steps=30, warmup=0.1)
    assert [learning_rate(spec, step) for step in range(1, 5)] == [1, 2, 3, 3]
