"""Per-token losses. Every tensor is [tokens]."""

import torch
from torch import Tensor

_EXP_LIMIT = 10.0


def bounded_exp(x: Tensor) -> Tensor:
    """exp, carried on as a straight line where it would soon overflow. It keeps a gradient."""
    capped = x.clamp(max=_EXP_LIMIT)
    return capped.exp() * (1 + (x - capped))


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate, and where its clip was active."""
    ratio = bounded_exp(logprobs - old_logprobs)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's estimator of KL(policy || reference), which is never negative."""
    gap = reference - logprobs
    return bounded_exp(gap) - gap - 1
