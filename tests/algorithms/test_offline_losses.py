import math

import pytest
import torch

from ray_rlhf import DPOSettings, ILQLSettings, KTOSettings, Tokens
from ray_rlhf.algorithms.dpo import preference_loss
from ray_rlhf.algorithms.ilql import ilql_loss
from ray_rlhf.algorithms.kto import kto_loss, mismatched
from ray_rlhf.algorithms.reward_model import reward_model_loss
from ray_rlhf.core.records import QValues
from tests.kit import assert_close


def test_a_reward_models_loss_ranks_and_centres():
    loss = reward_model_loss(torch.tensor([[2.0, 1], [0, 0], [-1, 1]]), center_coef=0.1)
    assert_close(loss.total, [math.log(1 + math.e**-1) + 0.9, math.log(2), math.log(1 + math.e**2)])
    assert loss.metrics["accuracy"].tolist() == [1, 0.5, 0]


def softplus(x):
    return math.log(1 + math.exp(x))


def log_odds(logprob):
    return math.log(math.exp(logprob) / (1 - math.exp(logprob)))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("sigmoid", softplus(-0.25 * (-2 + 12))),
        ("ipo", (-2 / 2 + 12 / 4 - 1 / (2 * 0.25)) ** 2),
        ("simpo", softplus(-(0.25 * (-1 + 3) - 0.7))),
        ("orpo", 1 + 0.25 * softplus(log_odds(-3) - log_odds(-1))),
    ],
)
def test_a_preference_loss_by_hand(loss, expected):
    settings = DPOSettings(loss=loss, beta=0.25, simpo_gamma=0.7)
    found = preference_loss(torch.tensor([[-2.0, -12]]), torch.tensor([[2.0, 4]]), settings)
    assert_close(found.total, [expected])
    assert found.metrics["accuracy"] == 1


def test_orpo_has_a_finite_gradient_for_a_certain_response():
    sums = torch.tensor([[0.0, -200]], requires_grad=True)
    preference_loss(sums, torch.ones(1, 2), DPOSettings(loss="orpo")).total.sum().backward()
    assert sums.grad.isfinite().all()


def test_kto_by_hand():
    settings = KTOSettings(beta=0.5, desirable_weight=2, undesirable_weight=3)
    loss = kto_loss(torch.tensor([5.0, 3]), torch.tensor([True, False]), 1.0, settings)
    assert_close(loss.total, [2 / (1 + math.exp(2)), 3 / (1 + math.exp(-1))])
    assert loss.metrics["accuracy"].tolist() == [1, 0]


def test_ktos_baseline_pairs_a_prompt_with_another_prompts_response_within_the_context():
    rows = [
        Tokens([1, 2, 7], [(2, 3)]),
        Tokens([1, 2, 8], [(2, 3)]),
        Tokens([3, 9, 9, 9], [(1, 4)]),
    ]
    found = [(one.ids, one.scored) for one in mismatched(rows, context=4)]
    assert found == [([1, 2, 9, 9], [9, 9]), ([1, 2, 9, 9], [9, 9]), ([3, 8], [8])]
    pictured = [Tokens([1, 2, 7 + n], [(2, 3)], images=(name,)) for n, name in enumerate("aab")]
    found = [(one.images, one.scored) for one in mismatched(pictured, context=4)]
    assert found == [(("a",), [9]), (("a",), [9]), (("b",), [8])]
    later = [Tokens([1, 7, 2, 8], [(1, 2), (3, 4)], images=("a",)), Tokens([3, 9], [(1, 2)])]
    found = [(one.ids, one.scored, one.images) for one in mismatched(later, context=4)]
    assert found == [([1, 7, 2, 9], [9], ("a",)), ([3, 8], [8], ())]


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
