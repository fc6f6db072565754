import pytest

from ray_rlhf import TrainSettings
from ray_rlhf.training.lr_schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [3, 6, 6, 6, 6]),
        ("linear", [3, 6, 6, 4, 2]),
        ("cosine", [3, 6, 6, 4.5, 1.5]),
    ],
)
def test_warm_up_and_decay(schedule, expected):
    settings = TrainSettings(steps=5, warmup_steps=2, learning_rate=6, schedule=schedule)
    assert [learning_rate(settings, step) for step in range(1, 6)] == pytest.approx(expected)


def test_a_warm_up_below_1_is_a_share_of_the_steps():
    settings = TrainSettings(steps=30, learning_rate=3, warmup_steps=0.1)
    assert [learning_rate(settings, step) for step in range(1, 5)] == [1, 2, 3, 3]
