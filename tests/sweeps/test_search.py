import math
from statistics import fmean

import pytest

from ray_rlhf import SweepSettings
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.search import should_stop, suggest
from ray_rlhf.sweeps.trial import Reading, Trial

OBJECTIVE = Objective("eval/reward", 1, max_kl=5)


def searched(space, search, count, seed=0, score=lambda values: 0.0):
    settings, trials = SweepSettings(base="none", space=space, search=search, trials=count), []
    while len(trials) < settings.count:
        values = suggest(settings, OBJECTIVE, trials, seed)
        trials.append(Trial(len(trials), values, "finished", [Reading(1, score(values), 0, 0)]))
    return [trial.values for trial in trials]


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
@pytest.mark.parametrize("seed", range(3))
def test_a_finite_space_is_covered_once(search, seed):
    space = {"a": {"choice": [None, ["q", "v"], "all"]}, "b.c": {"randint": [2, 5]}}
    points = searched(space, search, 99, seed)
    wanted = [{"a": a, "b.c": c} for a in space["a"]["choice"] for c in (2, 3, 4)]
    assert sorted(map(str, points)) == sorted(map(str, wanted))


def test_optuna_closes_in_on_the_best_faster_than_chance():
    def nearness(values):
        return -abs(math.log10(values["rate"]) + 2)

    def late(search):
        space = {"rate": {"loguniform": [1e-6, 1]}}
        sweeps = [searched(space, search, 20, seed, nearness) for seed in range(4)]
        return fmean(nearness(point) for points in sweeps for point in points[10:])

    assert late("optuna") > late("random") + 0.4


@pytest.mark.parametrize(
    ("step", "value", "kl", "stops"),
    [
        (1, 0.0, 9, False),
        (2, 2.2, 1, False),
        (2, 1.9, 1, True),
        (2, 9.0, 6, True),
        (4, 0, 1, False),
    ],
)
def test_asha_keeps_the_top_third_of_those_that_can_win_at_each_rung(step, value, kl, stops):
    settings = SweepSettings(base="none", space={"a": {"choice": [1]}})
    figures = [(0.0, 1), (1.0, 1), (2.0, 1), (3.0, 1), (99.0, 6)]
    others = [Trial(n, {}, readings=[Reading(2, v, 0, k)]) for n, (v, k) in enumerate(figures)]
    others.append(Trial(7, {}, "failed", readings=[Reading(2, 99, 0, 1)]))
    others.append(Trial(8, {}, readings=[Reading(2, 99, 0, 1), Reading(4, 99, 0, 6)]))
    own = Trial(9, {}, readings=[Reading(2, 9, 0, 1)] * (step > 2) + [Reading(step, value, 0, kl)])
    assert should_stop(settings, OBJECTIVE, [*others, own], own, first=2) == stops


def test_optuna_follows_the_scores_of_running_trials_and_spreads_its_proposals():
    settings = SweepSettings(base="none", space={"x": {"uniform": [0, 1]}}, trials=20)
    proposals = []
    for seed in range(6):
        trials = [
            Trial(n, {"x": x}, "running" if n else "finished", [Reading(1, x, 0, 0)])
            for n, x in enumerate([0.1, 0.3, 0.5, 0.7, 0.9])
        ]
        for number in range(5, 8):
            trials.append(Trial(number, suggest(settings, OBJECTIVE, trials, seed)))
        proposals.append(sorted(trial.values["x"] for trial in trials[5:]))
    assert fmean(map(fmean, proposals)) > 0.7
    assert fmean(high - low for low, _, high in proposals) > 0.05
