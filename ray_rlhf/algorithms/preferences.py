"""Losses on pairs of a chosen and a rejected response. Every tensor is [pairs, 2], chosen first."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from ray_rlhf.algorithms.base import Loss


def reward_model_loss(scores: Tensor, center_coef: float) -> Loss:
    """Bradley and Terry's, which fixes only differences; a small penalty keeps scores near zero."""
    ranking = _ranking(scores)
    return Loss(ranking.total + center_coef * scores.sum(1).square(), ranking.metrics)


def dpo_loss(logprobs: Tensor, reference: Tensor, beta: float) -> Loss:
    """DPO (Rafailov et al. 2023): the same ranking, of the reward that the policy implies."""
    return _ranking(beta * (logprobs - reference))


def _ranking(scores: Tensor) -> Loss:
    chosen, rejected = scores.unbind(1)
    margin = chosen - rejected
    right = (margin.sign() + 1) / 2  # a tie counts half
    metrics = {"accuracy": right, "margin": margin, "chosen": chosen, "rejected": rejected}
    return Loss(-logsigmoid(margin), metrics)
