import random

import pytest

from ray_rlhf.rewards.scorer import Scorer
from tests import kit


def outcome(response, gold, **options):
    scorer = Scorer(kit.settings(rewards=[{"type": "math", **options}]))
    scores = scorer.score([kit.sample(text=response, answer=gold)], 1, False)
    counted = {"right": scores.total} | scores.measures
    (name,) = [name for name, values in counted.items() if values == [1]] or [None]
    return name and name.removeprefix("math/")


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        ("#### 1,234\n" + "Question: 5 and 6 make 11. " * 15, "1234", "right"),
        ("#### 1234\nQuestion: next\n#### 7", "So 2 + 2\n#### 1,234", "right"),
        ("#### 1. Add the eggs\n3 + 4\n#### 7", 7, "right"),
        ("so \\boxed{\\frac{1}{2}} of 8", "0.5", "right"),
        ("The answer is **$18.00**, after 3 days", "18", "right"),
        ("That leaves 10-3", "3", "right"),
        ("#### -3", "3", "wrong"),
        ("#### 12", "1234", "wrong"),
        ("#### 1/0", "1", "wrong"),
        ("#### " + "9" * 5000, "1", "wrong"),
        ("I cannot say.", "1234", "no_answer"),
        ("", "0", "no_answer"),
        ("#### 0", 0, "right"),
        ("#### 4", None, None),
    ],
)
def test_answers(response, gold, expected):
    assert outcome(response, gold) == expected


def test_strict_takes_only_a_marked_answer():
    assert outcome("I get 4", "4") == "right"
    assert outcome("I get 4", "4", strict=True) == "no_answer"


@pytest.mark.parametrize("seed", range(10))
def test_any_number_however_it_is_written(seed):
    rng = random.Random(seed)
    number = rng.randint(-(10**7), 10**7)
    for digits in (f"{number}", f"{number:,}", f"{number:,.2f}"):
        for frame in ("#### {}", "#### {}.", "\\boxed{{{}}}", "the answer is {} eggs", "so {}."):
            response = f"First {rng.randint(0, 99)} apples.\n{frame.format(digits)}"
            assert outcome(response, f"#### {number}") == "right"
            assert outcome(response, f"#### {number + 1}") == "wrong"
