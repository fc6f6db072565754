"""Attention under an additive mask, with each query's log-sum-exp, and with no gradient."""

from functools import cache

import torch
from torch import Tensor

from ray_rlhf.core.internals.torch import cpu_flash_attention, cpu_supports


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Tensors are [heads, batch, tokens, width], and `bias` is [1, batch, queries, keys].

    Scores are float32, since some models' are in the thousands, where bfloat16 steps by 8.
    """
    if not (query.is_cpu and query.dtype == torch.bfloat16 and _has_amx()):
        query, key, value, bias = query.float(), key.float(), value.float(), bias.float()
    if query.is_cpu and key.shape[3] == value.shape[3]:
        return cpu_flash_attention(query, key, value, bias, scale)
    scores = torch.add(bias, query.float() @ key.float().mT, alpha=scale)
    weights = scores.softmax(3)
    return weights @ value.float(), scores.amax(3) - weights.amax(3).log()


@cache
def _has_amx() -> bool:
    """Without it, torch's kernel multiplies in bfloat16 by MKL, which is tuned for AMX."""
    return cpu_supports("amx_tile")
