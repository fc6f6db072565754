"""Simulated sweeps, judged by the real leaderboard and scheduler. `-s` prints the figures."""

import math
from statistics import fmean

import numpy as np
import pytest

from ray_rlhf import SweepSettings
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.noise import TrialReading, p_value
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.search import should_stop
from ray_rlhf.sweeps.trial import Details, Reading, Trial

OBJECTIVE = Objective("eval/reward", 1, None)
ASHA = SweepSettings(base="none", space={"a": {"choice": [1]}})
SWEEPS = 200


def scored(trial, step, scores):
    scores = np.asarray(scores, float)
    error = scores.std(ddof=1) / math.sqrt(len(scores))
    trial.readings.append(Reading(step, scores.mean(), error, 0))
    trial.details.scores[step] = scores.tolist()
    return trial


def finished(number, scores, held_out=""):
    trial = Trial(number, {}, "finished", trainable=1, details=Details(held_out=held_out))
    return scored(trial, 1, scores)


def simulated(seed, gains, prompts, binary, rungs=()):
    """A score is a prompt's ease, plus noise as large, plus the trial's gain; or its sign."""
    random = np.random.default_rng((seed, len(gains), prompts))
    ease, trials = random.normal(size=prompts), []
    for number, gain in enumerate(gains, 1):
        trials.append(trial := Trial(number, {}, "finished", trainable=1))
        for step in (*rungs, 9):
            scores = ease + random.normal(size=prompts) + gain
            scored(trial, step, scores > 0 if binary else scores)
            if step in rungs and should_stop(ASHA, OBJECTIVE, trials, trial, first=1):
                trial.status = "stopped"
                break
    return trials


def named(trials):
    """The trial that the verdict calls best, and then those that tie with it."""
    best, _, *tied = Leaderboard(OBJECTIVE, [], trials).verdict()
    return [best.split()[4][:3], *(tied[0].rpartition(": ")[2].split(", ") if tied else ())]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("trials", "prompts", "power"),
    [(2, 8, 0), (2, 64, 0.3), (4, 256, 0.8), (12, 64, 0.05), (32, 16, 0)],
)
def test_noise_seldom_wins_alone_and_a_better_trial_is_found(trials, prompts, power, binary):
    def verdicts(gain):
        gains = [gain] + [0] * (trials - 1)
        return [named(simulated(seed, gains, prompts, binary)) for seed in range(SWEEPS)]

    by_noise, better = fmean(len(names) == 1 for names in verdicts(0)), verdicts(0.5)
    alone = fmean(names == ["001"] for names in better)
    first, kept = fmean(n[0] == "001" for n in better), fmean("001" in n for n in better)
    print(f"\n{trials=} {prompts=} {binary=}: {by_noise=:.1%} {first=:.1%} {alone=:.1%}")
    assert by_noise <= 0.1 and kept >= 0.95 and alone >= power


@pytest.mark.parametrize(("trials", "binary"), [(2, False), (2, True), (4, True)])
def test_asha_spares_a_trial_within_noise_and_stops_one_that_is_clearly_worse(trials, binary):
    def sweeps(gain):
        gains = [0] * (trials - 1) + [gain]
        return [simulated(seed, gains, 64, binary, rungs=(1, 3)) for seed in range(SWEEPS)]

    alike = sweeps(0)
    by_noise = fmean(len(named(sweep)) == 1 for sweep in alike)
    equal, worse = (fmean(one[-1].status == "stopped" for one in s) for s in (alike, sweeps(-1)))
    print(f"\nASHA {trials=} {binary=}: {by_noise=:.1%} stopped {equal=:.1%} {worse=:.1%}")
    assert by_noise <= 0.1 and equal <= 0.03 and worse >= 0.8


def test_pairing_finds_a_small_steady_lead_but_only_on_the_same_prompts():
    ease = np.arange(16)
    behind, ahead = finished(1, ease), finished(2, ease + 0.1 + ease % 2 / 100)
    assert named([behind, ahead]) == ["002"]
    ahead.details.held_out = "others"
    assert named([behind, ahead]) == ["002", "001"]
    ahead.details = Details()  # as an earlier release stored it
    assert named([behind, ahead]) == ["002", "001"]


def test_equal_trials_tie_and_a_prompt_without_a_score_is_left_out():
    one, two = finished(1, [0, 1, 1, 0]), finished(2, [0, 1, 1, 0])
    one.details.scores[1][0] = None
    assert named([one, two]) == ["001", "002"]


@pytest.mark.parametrize(
    ("prompts", "t", "p"), [(4, 3.182, 0.025), (8, 3.499, 0.005), (64, 1.669, 0.05)]
)
def test_the_p_value_is_that_of_students_table(prompts, t, p):
    gaps = np.resize([1, -1], prompts) + t / math.sqrt(prompts - 1)
    pair = [TrialReading(one, one.last) for one in (finished(1, gaps), finished(2, gaps * 0))]
    assert p_value(*pair, sign=1) == pytest.approx(p, rel=0.06)
    assert p_value(*pair, sign=-1) == pytest.approx(1 - p, abs=0.003)
