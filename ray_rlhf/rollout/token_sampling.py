"""Sampling each row's next token, from a random number of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ray_rlhf.models.logprobs import in_slices
from ray_rlhf.models.top_tokens import keep_top_k, keep_top_p
from ray_rlhf.rollout.rows import SamplingParams

_BLOCK = 256


class Drawn(NamedTuple):
    """Each is [rows]."""

    tokens: Tensor
    logprobs: Tensor  # renormalised over the tokens that top-k and top-p kept
    kept: Tensor  # how many those were; 0 if no row has either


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

    def __call__(self, logits: Tensor, uniforms: Tensor) -> Drawn:
        parts = [self._pick(*some) for some in in_slices(logits, uniforms, self.columns)]
        return Drawn(*map(torch.cat, zip(*parts, strict=True)))

    def _pick(self, logits: Tensor, uniforms: Tensor, columns: Tensor) -> Drawn:
        temperature, top_k, top_p = columns.split(1, 1)
        logits = logits / temperature.where(temperature > 0, 1) if self.scales else logits
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        if self.all_greedy:
            tokens = logprobs.argmax(1)
        else:
            weights = logprobs.exp()
            weights = keep_top_k(weights, top_k, self.most_kept) if self.most_kept else weights
            weights = keep_top_p(weights, top_p) if self.has_top_p else weights
            tokens = draw(weights, uniforms)
            if self.some_greedy:
                tokens = tokens.where(temperature[:, 0] > 0, logprobs.argmax(1))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        if self.all_greedy or not (self.most_kept or self.has_top_p):
            return Drawn(tokens, chosen, torch.zeros_like(tokens))
        restricted = ((temperature > 0) & ((top_k > 0) | (top_p < 1)))[:, 0]
        renormalised = chosen - weights.sum(1).log().where(restricted, 0)
        return Drawn(tokens, renormalised, (weights > 0).sum(1) * restricted)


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
