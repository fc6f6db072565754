"""ILQL (Snell et al. 2022): implicit Q-learning on scored text."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.records import QValues

_MAX_LOG_WEIGHT = 5.0


def ilql_loss(
    logprobs: Tensor, heads: QValues, rewards: Tensor, last: Tensor, settings: ILQLSettings
) -> Loss:
    """All are [tokens], response after response. `last` is true at the end of each.

    `rewards` gives each token its response's reward, which only the last one earns.
    """
    following = heads.value.detach().roll(-1)
    wanted = torch.where(last, rewards, settings.gamma * following)
    q = (heads.q - wanted).square().sum(0)

    advantage = heads.target - heads.value
    value = torch.where(advantage > 0, settings.tau, 1 - settings.tau) * advantage.square()
    conservative = -heads.q_logprobs.sum(0)
    weight = (settings.loss_beta * advantage.detach()).clamp(max=_MAX_LOG_WEIGHT).exp()
    language = -weight * logprobs
    return Loss(
        q + value + settings.cql_coef * conservative + settings.lm_coef * language,
        {"loss/q": q, "loss/value": value, "loss/cql": conservative, "loss/lm": language},
    )
