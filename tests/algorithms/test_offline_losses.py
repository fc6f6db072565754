import math

import torch

from ray_rlhf import ILQLSettings
from ray_rlhf.algorithms.dpo import dpo_loss
from ray_rlhf.algorithms.ilql import ilql_loss
from ray_rlhf.algorithms.reward_model import reward_model_loss
from ray_rlhf.records import QValues
from tests.kit import assert_close


def test_a_reward_models_loss_ranks_and_centres():
    loss = reward_model_loss(torch.tensor([[2.0, 1], [0, 0], [-1, 1]]), center_coef=0.1)
    assert_close(loss.total, [math.log(1 + math.e**-1) + 0.9, math.log(2), math.log(1 + math.e**2)])
    assert loss.metrics["accuracy"].tolist() == [1, 0.5, 0]


def test_dpo_ranks_by_the_gain_over_the_reference():
    loss = dpo_loss(torch.tensor([[-9.0, -4]]), torch.tensor([[-10.0, -1]]), beta=0.5)
    assert_close(loss.total, [math.log(1 + math.exp(-2))])


def test_ilql_by_hand_on_responses_of_two_tokens_and_one():
    value = torch.tensor([0.0, 2, 4], requires_grad=True)
    heads = QValues(
        q=torch.tensor([[0.0, 1, 0], [3, 1, -1]]),
        q_logprobs=torch.full((2, 3), -1.0),
        target=torch.tensor([1.0, 1, 4]),
        value=value,
    )
    settings = ILQLSettings(gamma=0.5, tau=0.7, cql_coef=0.1, lm_coef=2, loss_beta=1)
    rewards, last = torch.tensor([3.0, 3, -1]), torch.tensor([False, True, True])
    loss = ilql_loss(torch.full((3,), -1.0), heads, rewards, last, settings)
    q, expectile, weights = [1 + 4, 4 + 4, 1 + 0], [0.7, 0.3, 0], [math.e, 1 / math.e, 1]
    assert_close(loss.total, torch.tensor([q, expectile, [0.2] * 3, weights, weights]).sum(0))
    loss.total.sum().backward()
    assert_close(value.grad, [-1.4, 0.6, 0])  # from the expectile alone
