"""The balance of a sweep's first draws, which are all proposed here before any trial has ended."""

import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from ray_rlhf import SweepSettings
from ray_rlhf.sweeps.confounding import confounded
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.search import suggest
from ray_rlhf.sweeps.trial import Trial

BINARY = {"a": {"choice": [1, 16]}, "b": {"choice": ["q", None]}, "c": {"randint": [3, 5]}}
MIXED = {
    "rank": {"choice": [1, 4, 16]},
    "rate": {"loguniform": [1e-6, 1]},
    "clip": {"uniform": [0, 6]},
    "seed": {"randint": [-600, 0]},
}


def drawn(space, count, seed, search="random", earlier=()):
    settings = SweepSettings(base="none", space=space, search=search, trials=count)
    trials = [Trial(number, values) for number, values in enumerate(earlier)]
    while len(trials) < settings.count:
        values = suggest(settings, Objective("eval/reward", 1, None), trials, seed)
        trials.append(Trial(len(trials), values))
    return [trial.values for trial in trials]


def uses(points, *keys):
    return sorted(Counter(tuple(point[key] for key in keys) for point in points).values())


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_four_trials_have_every_pair_of_values_of_three_binary_settings(search):
    designs = [drawn(BINARY, 4, seed, search) for seed in range(60)]
    for points in designs:
        assert all(uses(points, *pair) == [1, 1, 1, 1] for pair in combinations(BINARY, 2))
        assert not confounded({key: [point[key] for point in points] for key in BINARY})
    assert len(set(map(str, designs))) > 20 and drawn(BINARY, 4, 0, search) == designs[0]


@pytest.mark.parametrize("seed", range(5))
def test_nine_trials_of_three_settings_with_three_values_are_a_latin_square(seed):
    points = drawn({key: {"choice": [1, 2, 3]} for key in "abc"}, 9, seed)
    assert all(uses(points, *pair) == [1] * 9 for pair in combinations("abc", 2))


@pytest.mark.parametrize("seed", range(5))
def test_each_stratum_comes_once_also_after_the_sweep_has_grown(seed):
    points = []
    for count in 6, 12:
        points = drawn(MIXED, count, seed, earlier=points)
        shares = [
            [math.log10(point["rate"]) / 6 + 1, point["clip"] / 6, (point["seed"] + 600.5) / 600]
            for point in points
        ]
        strata = (np.array(shares).T * count).astype(int)
        assert (np.sort(strata) == np.arange(count)).all()
        assert uses(points, "rank") == [count // 3] * 3
        assert np.abs(np.corrcoef(strata) - np.eye(3)).max() < 0.5


def test_optuna_stays_balanced_while_no_trial_has_finished():
    for seed in range(5):
        points = drawn(BINARY | {"d": {"choice": [1, 2, 3, 4]}}, 8, seed, "optuna")
        assert [uses(points, key) for key in "abcd"] == [[4, 4]] * 3 + [[2] * 4]


def test_a_stored_sweep_is_evened_out_and_trials_from_another_space_are_ignored():
    lopsided = [{"a": 1, "b": b, "c": c} for b in ("q", None) for c in (3, 4)][:3]
    points = drawn(BINARY, 7, 0, earlier=[{"a": 2, "b": "q", "c": 9}, *lopsided])[1:]
    assert uses(points, "a") == [3, 3] and uses(points, *BINARY) == [1] * 6


def test_a_long_sweep_covers_a_finite_space_once():
    points = drawn({"a": {"randint": [0, 10]}, "b": {"choice": [1, 2, 3, 4]}}, 99, 0)
    assert uses(points, "a", "b") == [1] * 40
