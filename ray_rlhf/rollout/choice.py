"""Choosing each row's next token from its own random number."""

import torch
from torch import Tensor

_BLOCK = 256


def restrict(probabilities: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Zero all but the `top_k` likeliest tokens, then all but the fewest that hold `top_p`."""
    if top_k and top_k < probabilities.shape[1]:
        floor = probabilities.topk(top_k).values[:, -1:]
        probabilities = probabilities * (probabilities >= floor)
    if top_p and top_p < 1:
        ordered = probabilities.sort(descending=True).values
        running = ordered.cumsum(1)
        last = torch.searchsorted(running, top_p * running[:, -1:])
        probabilities = probabilities * (probabilities >= ordered.gather(1, last))
    return probabilities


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
