import pytest

from ray_rlhf import load_config
from ray_rlhf.config.ranking import direction
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.settings import SweepSettings
from ray_rlhf.sweeps.trial import Reading

CONFIG = {
    "model": {"name": "org/model"},
    "algorithm": {"name": "ppo"},
    "data": {"eval_sets": {"loss": "a/b", "hard": "a/c"}},
    "rewards": [{"type": "math", "id": "grad_norm"}, {"type": "math", "id": "teacher_kl"}],
}
LOWEST = "loss loss/value loss/kl kl/mean eval/kl eval/loss eval/hard/loss/lm eval/loss/kl "
LOWEST += "time/rollout memory/peak_gb reward/failed episode/errors grad_norm -eval/length"
HIGHEST = "eval/reward eval/loss/reward eval/hard/pass@1 accuracy reward/grad_norm eval/length "
HIGHEST += "eval/teacher_kl rollout/tokens_per_second"


def objective(**settings):
    sweep = SweepSettings(base="demo", space={"seed": {"choice": [1]}}, **settings)
    return Objective.of(sweep, load_config(CONFIG))


@pytest.mark.parametrize("metric", (LOWEST + " " + HIGHEST).split())
def test_sweeps_and_the_best_step_agree_on_what_is_better(metric):
    name, sign = metric.removeprefix("-"), -1 if metric in LOWEST.split() else 1
    assert direction(metric, load_config(CONFIG)) == (name, sign)
    sweep = objective(metric=metric)
    assert (sweep.metric, sweep.score(Reading(1, 2.0, None, None))) == (name, 2 * sign)


def test_a_sweeps_mode_decides_if_it_is_given():
    assert objective(metric="loss/value", mode="max").sign == 1
