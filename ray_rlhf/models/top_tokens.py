"""The tokens that top-k and top-p sampling keep, found with no sort of the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

_DIGIT_BITS = 15  # a float32 from 0 to 1 is an integer of 30 bits, with the same order


class TopTokens(NamedTuple):
    """What a sampler drew from, so that the learner can renormalise over the same tokens."""

    top_k: int | None
    top_p: float | None
    banned: tuple[int, ...] = ()  # an image's placeholder, and the like

    def mask(self, probs: Tensor, tokens: Tensor, kept: Tensor) -> Tensor:
        """probs [n, vocabulary] -> true at the sampled `tokens`, and at the `kept` likeliest.

        Both are [n, 1]. Where the sampler gave no count, `kept` is 0 and top-k and top-p decide.
        It changes `probs`.
        """
        for token in self.banned:
            probs[:, token].zero_()
        if not self.top_k and self.top_p in (None, 1):
            found = torch.ones_like(probs, dtype=torch.bool)
        elif kept.all():
            spare = probs.shape[1] - kept.float() + 0.5
            found = probs >= _least_kept(probs, torch.ones_like(probs), spare)
        else:
            like = probs[:, :1]
            if self.top_k:
                probs = keep_top_k(probs, torch.full_like(like, self.top_k), self.top_k)
            found = keep_top_p(probs, torch.full_like(like, self.top_p or 1)) > 0
        for token in self.banned:
            found[:, token].zero_()
        return found.scatter_(1, tokens, True)


def keep_top_k(weights: Tensor, top_k: Tensor, most: int) -> Tensor:
    """Zero all but each row's `top_k` [rows, 1] likeliest tokens. A row with 0 keeps all."""
    highest = weights.topk(min(most, weights.shape[1])).values
    floor = highest.gather(1, top_k.long().clamp(1, highest.shape[1]) - 1)
    return weights * (weights >= floor * (top_k > 0))


def keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the fewest tokens that hold `top_p` [rows, 1] of each row's weight, and ties."""
    spare = (1 - top_p) * weights.sum(1, keepdim=True)
    return weights * (_least_kept(weights, weights, spare) * (top_p < 1) <= weights)


def _least_kept(weights: Tensor, costs: Tensor, spare: Tensor) -> Tensor:
    """[rows, 1]: the least weight left when the lowest are dropped for `spare` of their `costs`.

    It is found as by radix selection: a histogram over the weights' upper bits, and then
    one over the lower bits in the bin that was chosen. Nothing is sorted.
    """
    bits, bins = weights.view(torch.int32), 2**_DIGIT_BITS
    upper, lower = (bits >> _DIGIT_BITS) & (bins - 1), bits & (bins - 1)
    high, dropped = _lowest_kept(upper, costs, spare)
    low, _ = _lowest_kept(lower, costs * (upper == high), dropped)
    return (high * bins + low).view(torch.float32)


def _lowest_kept(digits: Tensor, weights: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the lowest digits while their weight is within `spare`, but never the last with any.

    Returns the first digit that stays, and what is left of `spare`.
    """
    masses = weights.new_zeros(len(weights), 2**_DIGIT_BITS).scatter_add_(1, digits.long(), weights)
    running = masses.cumsum(1)
    point = spare.minimum(running[:, -1:] * (1 - 1e-6)).clamp(min=0)
    digit = torch.searchsorted(running, point, right=True).clamp(max=masses.shape[1] - 1)
    return digit.int(), spare - running.gather(1, digit) + masses.gather(1, digit)
