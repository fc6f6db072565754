import random
from pathlib import Path

import pytest
import torch

import ray_rlhf
from ray_rlhf import Experience, Failed, RewardError, algorithms
from ray_rlhf.algorithms.scores import ScoreShaper, failures_last
from ray_rlhf.rewards.outcomes import joined, summed
from tests import kit

JUDGE = {"type": "judge", "url": "http://127.0.0.1:9", "model": "m", "rubric": "r"}
FUNCTION = {"type": "function", "path": "mine.py:score"}
FAILED = Failed("it hung")
METHODS = [
    {"name": "grpo"},
    {"name": "grpo", "scale_advantages": False, "missing_eos_penalty": 2},
    {"name": "rloo", "score_clip": 1},
    {"name": "ppo", "lam": 1},
]
SAMPLES, GROUP = 8, 4


def advantages(config, outcomes, ended):
    scores = summed(config, outcomes, SAMPLES)
    totals = torch.tensor([torch.nan if total is None else total for total in scores.total])
    shaped = ScoreShaper(config.algorithm)(totals.double(), ended, torch.zeros(SAMPLES))
    failed = torch.tensor([cause is not None for cause in scores.failures])
    zeros, mask = torch.zeros(SAMPLES, 1), torch.ones(SAMPLES, 1, dtype=torch.bool)
    ranked = failures_last(shaped, failed, GROUP)
    experience = Experience(mask, zeros, zeros, zeros, ranked, GROUP, zeros, zeros, failed)
    found = algorithms.build(config.algorithm).advantages(experience)
    return (found[0] if isinstance(found, tuple) else found).flatten()


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_turning_a_score_into_a_failure_never_raises_its_advantage(method):
    """Without GRPO's scaling that needs a worst score, which only a bounded reward has."""
    for seed in range(150):
        rng = random.Random(seed)
        kinds = [JUDGE, *rng.choices([JUDGE, FUNCTION], k=rng.randint(0, 3))]
        rewards = [kind | {"weight": rng.choice([-3, -1, -0.01, 0.5, 1, 10])} for kind in kinds]
        rollout = {"samples_per_prompt": GROUP}
        config = kit.settings(algorithm=method, rewards=rewards, rollout=rollout)
        outcomes, failing = {}, []
        for reward in config.rewards:
            may_fail = reward.is_bounded or method == METHODS[0]
            values = [0.0, 1.0, rng.random()] if reward.is_bounded else [rng.gauss(0, 50), -2.0]
            others = [None, FAILED] if may_fail else [None]
            outcomes[reward.id] = rng.choices(3 * values + others, k=SAMPLES)
            failing += [reward.id] if may_fail else []
        name, row = rng.choice(failing), rng.randrange(SAMPLES)
        outcomes[name][row] = rng.random() if name.startswith("judge") else rng.gauss(0, 99)
        ended = torch.tensor(rng.choices([True, False], k=SAMPLES))
        before = advantages(config, outcomes, ended)
        outcomes[name][row] = FAILED
        after = advantages(config, outcomes, ended)
        group = after.view(-1, GROUP)[row // GROUP]
        assert after[row] <= before[row] + 1e-5, seed
        assert method["name"] == "ppo" or after[row] <= group.min() + 1e-9, seed


def test_a_harm_judge_that_refuses_a_sample_ranks_it_last():
    rewards = [JUDGE | {"weight": -1}, FUNCTION]
    config = kit.settings(algorithm=METHODS[0], rewards=rewards, rollout={"samples_per_prompt": 4})
    outcomes = {"judge": [FAILED, 1.0, 0.2, 0.1] * 2, "score": [5.0, 0.0, 0.0, 0.0] * 2}
    found = advantages(config, outcomes, torch.ones(SAMPLES, dtype=torch.bool))
    assert found[:4].argsort().tolist() == [0, 1, 2, 3]


def test_the_worst_score_is_the_whole_batchs():
    config = kit.settings(rewards=[FUNCTION, JUDGE | {"eval_only": True, "weight": -1}])
    first = summed(config, {"score": [FAILED, 2.0], "judge": [0.5, FAILED]}, 2)
    second = summed(config, {"score": [-4.0, None], "judge": [0.0, 0.0]}, 2)
    scores = joined(config, [first, second])
    assert first.total == [0, 2] and scores.total == [-4, 2, -4, None]
    assert scores.by_reward["judge"] == [0.5, 1, 0, 0]
    assert scores.failures == ["it hung", None, None, None]


def train(reward, *overrides):
    return ray_rlhf.train("tiny.yaml", ["cluster.inline=true", *overrides], rewards=reward)


def test_failures_count_in_training_and_in_evaluations(project):
    def reward(responses):
        return [1.0 if row % 4 else FAILED for row in range(len(responses))]

    run = train(reward, "train.steps=1", "algorithm.kl_coef=0")
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert (last["reward/failed"], last["reward/mean"], last["groups/equal"]) == (4, 0.75, 0)
    assert (last["eval/failed"], last["eval/reward"]) == (1, 0.75) and last["grad_norm"] > 0
    assert "it hung" in kit.json_lines(run / "samples.jsonl")[0]["failure"]


@pytest.mark.parametrize(
    ("outcome", "steps", "cause"),
    [(FAILED, 15, "16 of 16 samples failed.*it hung"), (None, 15, "None"), (None, 1, "None")],
)
def test_a_run_without_scores_stops_with_the_cause(project, outcome, steps, cause):
    with pytest.raises(RewardError, match=f"At step {min(steps, 3)}, .*{cause}"):
        train(lambda responses: [outcome] * len(responses), f"train.steps={steps}")
    assert Path("runs/tiny/checkpoints/step-000002").exists() == (steps > 2)


def test_a_few_steps_to_which_no_reward_applies_do_not_stop_a_run(project):
    def reward(responses, trainer_state):
        return [None if trainer_state.global_step else len(text) for text in responses]

    assert (train(reward, "train.steps=5", "data.eval=null") / "adapter").exists()
