"""Losses that several algorithms share. Tensors are [tokens], unless a function says otherwise."""

import torch
from torch import Tensor

_EXP_LIMIT = 10.0


def bounded_exp(x: Tensor) -> Tensor:
    """exp, continued as a straight line above a limit. Unlike a clamp, it still has a gradient."""
    capped = x.clamp(max=_EXP_LIMIT)
    return capped.exp() * (1 + (x - capped))


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate loss, and a mask of the tokens that were clipped."""
    ratio = bounded_exp(log_ratio)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def cispo_loss(
    logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax 2025) caps the ratio as a constant weight, so each token keeps a gradient."""
    ratio = log_ratio.detach().exp()
    return -ratio.clamp(max=cap) * advantages * logprobs, ratio > cap


def sapo_loss(log_ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """SAPO (Gao et al. 2025) has a smooth gate in place of the clip, with a τ for each sign."""
    tau = torch.where(advantages > 0, positive, negative)
    return -4 / tau * torch.sigmoid(tau * (bounded_exp(log_ratio) - 1)) * advantages


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's estimator of KL(policy || reference), which is never negative."""
    gap = reference - logprobs
    return bounded_exp(gap) - gap - 1


def bradley_terry_loss(scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """scores [pairs, 2], chosen first -> the loss and the metrics of each pair."""
    chosen, rejected = scores.unbind(1)
    margin = chosen - rejected
    accuracy = (margin.sign() + 1) / 2  # a tie counts half
    metrics = {"accuracy": accuracy, "margin": margin, "chosen": chosen, "rejected": rejected}
    return -torch.nn.functional.logsigmoid(margin), metrics
