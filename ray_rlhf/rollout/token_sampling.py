"""Sampling each row's next token, from a random number of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ray_rlhf.models.logprobs import in_slices, log_softmax
from ray_rlhf.models.q_heads import QHeads

_BLOCK = 256


@dataclass(frozen=True)
class TokenSampler:
    """Logits and uniform random numbers go in, and tokens and their log-probs come out."""

    top_k: int | None
    top_p: float | None
    q_heads: QHeads | None  # ILQL's heads, whose advantages are added to the logits
    guidance: float  # the weight of those advantages

    def guided(self, logits: Tensor, hidden: Tensor) -> Tensor:
        if self.guidance and self.q_heads:
            return logits + self.guidance * self.q_heads.advantages(hidden)
        return logits

    def __call__(
        self, logits: Tensor, uniforms: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Tokens, and their log-probs before any top-k or top-p, as the learner will see them."""
        parts = [self._pick(some, own, temperature) for some, own in in_slices(logits, uniforms)]
        tokens, logprobs = map(torch.cat, zip(*parts, strict=True))
        return tokens, logprobs

    def _pick(self, logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = log_softmax(logits, temperature or 1.0)
        if temperature == 0:
            tokens = logprobs.argmax(1)
        else:
            tokens = draw(restrict(logprobs.exp(), self.top_k, self.top_p), uniforms)
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def restrict(probabilities: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Zero all but the `top_k` likeliest tokens, then all but the fewest that hold `top_p`."""
    if top_k and top_k < probabilities.shape[1]:
        floor = probabilities.topk(top_k).values[:, -1:]
        probabilities = probabilities * (probabilities >= floor)
    if top_p and top_p < 1:
        ordered = probabilities.sort(descending=True).values
        running = ordered.cumsum(1)
        last = torch.searchsorted(running, top_p * running[:, -1:])
        floor = ordered.gather(1, last.clamp(max=ordered.shape[1] - 1))  # past the end if NaN
        probabilities = probabilities * (probabilities >= floor)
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
