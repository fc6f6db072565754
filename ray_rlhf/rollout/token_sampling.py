"""Sampling each row's next token, from a random number of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_rlhf.models.logprobs import in_slices
from ray_rlhf.rollout.rows import SamplingParams

_BLOCK = 256
_DIGIT_BITS = 15  # a float32 from 0 to 1 is an integer of 30 bits, with the same order


class TokenSampler:
    """For one batch: logits and uniform random numbers go in, and tokens and log-probs come out.

    It never reads from the device, and does no work for a parameter that no row uses.
    """

    def __init__(self, params: Sequence[SamplingParams], device: torch.device) -> None:
        columns = [(own.temperature, own.top_k or 0, own.top_p or 1) for own in params]
        self.columns = torch.tensor(columns, dtype=torch.float32, device=device)
        temperatures, top_k, top_p = (set(column) for column in zip(*columns, strict=True))
        self.scales, self.most_kept = bool(temperatures - {0, 1}), int(max(top_k))
        self.some_greedy, self.all_greedy = 0 in temperatures, temperatures == {0}
        self.has_top_p = min(top_p) < 1

    def __call__(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens, and their log-probs before any top-k or top-p, as the learner will see them."""
        parts = [self._pick(*some) for some in in_slices(logits, uniforms, self.columns)]
        tokens, logprobs = map(torch.cat, zip(*parts, strict=True))
        return tokens, logprobs

    def _pick(self, logits: Tensor, uniforms: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        temperature, top_k, top_p = columns.split(1, 1)
        logits = logits / temperature.where(temperature > 0, 1) if self.scales else logits
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        if self.all_greedy:
            tokens = logprobs.argmax(1)
        else:
            weights = logprobs.exp()
            weights = keep_top_k(weights, top_k, self.most_kept) if self.most_kept else weights
            tokens = draw(keep_top_p(weights, top_p) if self.has_top_p else weights, uniforms)
            if self.some_greedy:
                tokens = tokens.where(temperature[:, 0] > 0, logprobs.argmax(1))
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def keep_top_k(weights: Tensor, top_k: Tensor, most: int) -> Tensor:
    """Zero all but each row's `top_k` [rows, 1] likeliest tokens. A row with 0 keeps all."""
    highest = weights.topk(min(most, weights.shape[1])).values
    floor = highest.gather(1, top_k.long().clamp(1, highest.shape[1]) - 1)
    return weights * (weights >= floor * (top_k > 0))


def keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the fewest tokens that hold `top_p` [rows, 1] of each row's weight, and ties.

    The least weight to keep is found as by radix selection: a histogram over the weights' upper
    bits, and then one over the lower bits in the bin that was chosen. Nothing is sorted.
    """
    bits, bins = weights.view(torch.int32), 2**_DIGIT_BITS
    upper, lower = (bits >> _DIGIT_BITS) & (bins - 1), bits & (bins - 1)
    high, dropped = _lowest_kept(upper, weights, (1 - top_p) * weights.sum(1, keepdim=True))
    low, _ = _lowest_kept(lower, weights * (upper == high), dropped)
    return weights * (bits >= (high * bins + low) * (top_p < 1))


def _lowest_kept(digits: Tensor, weights: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the lowest digits while their weight is within `spare`, but never the last with any.

    Returns the first digit that stays, and what is left of `spare`.
    """
    masses = weights.new_zeros(len(weights), 2**_DIGIT_BITS).scatter_add_(1, digits.long(), weights)
    running = masses.cumsum(1)
    point = spare.minimum(running[:, -1:] * (1 - 1e-6)).clamp(min=0)
    digit = torch.searchsorted(running, point, right=True).clamp(max=masses.shape[1] - 1)
    return digit.int(), spare - running.gather(1, digit) + masses.gather(1, digit)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """weights [rows, vocabulary], uniforms [rows] in [0, 1) -> tokens [rows].

    The inverse of the cumulative distribution, in two stages: a block of the vocabulary, then a
    token within it. A running sum over the whole vocabulary would be serial and slow.
    """
    rows, size = weights.shape
    whole = size - size % _BLOCK
    masses = torch.cat(
        [
            weights[:, :whole].reshape(rows, whole // _BLOCK, _BLOCK).sum(2),
            weights[:, whole:].sum(1, keepdim=True),
        ],
        dim=1,
    )
    block, remainder = _invert(masses, uniforms[:, None])
    tokens = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    inside = weights.gather(1, tokens.clamp(max=size - 1)) * (tokens < size)
    offset, _ = _invert(inside, remainder)
    return (block * _BLOCK + offset)[:, 0].clamp(max=size - 1)


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry on which each uniform falls, never one of no mass, and how far into it."""
    running = masses.double().cumsum(1)
    point = uniforms.clamp(0, 1 - 1e-12) * running[:, -1:]
    index = torch.searchsorted(running, point, right=True).clamp(max=masses.shape[1] - 1)
    mass = masses.gather(1, index)
    return index, 1 - (running.gather(1, index) - point) / mass
