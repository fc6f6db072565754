import math

import pytest
import torch

import ray_rlhf
from ray_rlhf import algorithms
from ray_rlhf.algorithms.losses import clipped_policy_loss, clipped_value_loss, k3
from ray_rlhf.training.model_runner import pieces_of
from ray_rlhf.training.token_loss import compute_advantages, select_targets
from tests.kit import assert_close, experience, sample


def test_the_policy_loss_clips_only_moves_in_the_advantages_direction():
    ratios, advantages = torch.tensor([2, 2, 0.5, 0.5]), torch.tensor([1.0, -1, 1, -1])
    loss, clipped = clipped_policy_loss(ratios.log(), advantages, 0.2, 0.3)
    assert_close(loss, [-1.3, 2, -0.5, 0.8])
    assert clipped.tolist() == [True, False, False, True]


def test_the_value_loss_is_the_worse_of_clipped_and_plain():
    loss = clipped_value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert_close(loss, [0.5 * 0.8**2, 0.5 * 2**2])


def test_k3():
    assert_close(k3(torch.tensor([-1.0, -2.0]), torch.tensor([-1.0, -1.0])), [0, math.e - 2])


@pytest.mark.parametrize(
    ("name", "loss"),
    [("PPO", "clip"), ("RLOO", "clip"), *(("GRPO", x) for x in ("clip", "gspo", "cispo", "sapo"))],
)
@pytest.mark.parametrize("old", [-101.0, -201.0])
def test_a_reference_100_above_the_policy_gives_finite_gradients(name, loss, old):
    algorithm = algorithms.build(getattr(ray_rlhf, f"{name}Settings")(loss=loss))
    ones = torch.ones(2, 3)
    step = experience(ones == 1, old * ones, -ones, 0 * ones, torch.tensor([0.0, 1.0]), 2)
    pieces = pieces_of([sample([1], [2, 3, 4])] * 2, [0, 1])
    targets = select_targets(step, compute_advantages(algorithm, step), pieces, "cpu")
    logprobs = torch.full((6,), -101.0, requires_grad=True)
    loss = algorithm.loss(ray_rlhf.Outputs(logprobs, torch.zeros(6)), targets).total.sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all() and logprobs.grad.any()
