import random
from math import nan

import pytest
import torch

import ray_rlhf
from ray_rlhf import algorithms
from ray_rlhf.algorithms.scores import ScoreShaper
from ray_rlhf.models.batching import length_mask
from ray_rlhf.training.token_loss import compute_advantages
from tests.kit import assert_close, experience

GRPO, PPO, RLOO = ray_rlhf.GRPOSettings, ray_rlhf.PPOSettings, ray_rlhf.RLOOSettings


def advantages(settings, scores, log_ratios=None):
    """Of one group of one-token responses."""
    zeros = torch.zeros(len(scores), 1)
    logprobs = zeros if log_ratios is None else torch.tensor(log_ratios)[:, None]
    group = experience(zeros == 0, logprobs, zeros, zeros, torch.tensor(scores), len(scores))
    return compute_advantages(algorithms.build(settings), group).advantages[:, 0]


def test_a_missing_reward_is_left_out_of_the_baseline():
    assert_close(advantages(GRPO(scale_advantages=False), [1, nan, 3]), [-1, 0, 1])
    assert_close(advantages(GRPO(), [1, nan, 3]), [-(0.5**0.5), 0, 0.5**0.5])
    assert_close(advantages(RLOO(), [1, nan, 3]), [-2, 0, 2])


@pytest.mark.parametrize("settings", [GRPO(), RLOO(), PPO()])
@pytest.mark.parametrize("scores", [[0.5, 0.5, 0.5], [0.1] * 7, [nan, 2.0, nan]])
def test_rewards_that_are_all_equal_give_no_advantage(settings, scores):
    scored = ~torch.tensor(scores).isnan()
    found = advantages(settings, scores)
    assert found.isfinite().all() and found[scored].abs().max() < 1e-3


def test_rloo_takes_the_kl_from_the_reward():
    found = advantages(RLOO(kl_coef=0.5), [1.0, 2.0, 6.0], log_ratios=[2.0, 0.0, 4.0])
    assert_close(found, [0 - 3, 2 - 2, 4 - 1])


@pytest.mark.parametrize("seed", range(10))
def test_ppo_equals_the_sum_in_the_paper(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths, gamma, lam = [rng.randint(1, 7) for _ in range(5)], rng.random(), rng.random()
    mask, scores = length_mask(lengths), torch.randn(5)
    logprobs, reference, values = torch.randn(3, *mask.shape) * mask
    expected = []
    for row, length in enumerate(lengths):
        rewards = (-0.1 * (logprobs - reference))[row, :length].tolist()
        rewards[-1] += scores[row].item()
        value = [*values[row, :length].tolist(), 0.0]
        errors = [rewards[t] + gamma * value[t + 1] - value[t] for t in range(length)]
        for t in range(length):
            expected.append(sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])))
    expected = torch.tensor(expected)

    algorithm = algorithms.build(PPO(kl_coef=0.1, gamma=gamma, lam=lam))
    targets = compute_advantages(
        algorithm, experience(mask, logprobs, reference, values, scores, 1)
    )
    assert_close(targets.returns[mask], expected + values[mask])
    assert_close(targets.advantages[mask], (expected - expected.mean()) / expected.std(False))


@pytest.mark.parametrize(("kl", "factor"), [(60, 1.02), (6.6, 1.01), (0, 0.98)])
def test_the_kl_coefficient_moves_towards_its_target(kl, factor):
    algorithm = algorithms.build(PPO(kl_coef=0.1, kl_target=6, kl_horizon=640))
    algorithm.adapt_kl_coef(kl, samples=64)
    assert algorithm.kl_coef == pytest.approx(0.1 * factor)


def test_scores_are_penalised_then_scaled_by_all_so_far_then_clipped():
    shape = ScoreShaper(PPO(missing_eos_penalty=1, scale_scores=True, score_clip=2))
    shape(torch.tensor([1.0, nan]), torch.tensor([True, True]), torch.zeros(2))
    shaped = shape(torch.tensor([4.0, 5.0]), torch.tensor([False, True]), torch.zeros(2))
    assert_close(shaped, [3 / 2, 2])  # the deviation of 1, 3 and 5 is 2


def test_the_overlong_penalty_falls_in_a_line_over_the_last_tokens():
    shape = ScoreShaper(GRPO(overlong_tokens=4))
    shaped = shape(torch.ones(5), torch.ones(5, dtype=torch.bool), torch.tensor([9, 4, 3, 1, 0]))
    assert_close(shaped, [1, 1, 0.75, 0.25, 0])
