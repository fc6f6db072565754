"""Longrope (Phi-3), whose rotary frequencies change once a sequence passes its original context.

transformers chooses them for a whole batch by its longest row, so a row's log-probs would depend on
the rows beside it. Here each row gets the frequencies that it would get alone.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _LongRope(nn.Module):
    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.rotary = rotary
        self.limit: int = rotary.config.rope_parameters["original_max_position_embeddings"]
        self.lengths: Tensor | None = None

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        if self.lengths is None:
            return self.rotary(x, position_ids)
        short = self.rotary(x, position_ids.clamp(max=self.limit - 1))
        long = self.rotary(x, nn.functional.pad(position_ids, (0, 1), value=self.limit))
        is_long = self.lengths[..., None] > self.limit
        pairs = zip(long, short, strict=True)
        return tuple(torch.where(is_long, one[:, :-1], other) for one, other in pairs)


def separate_rows(model: Any) -> None:
    """Call on each model as it is loaded."""
    model.long_ropes = []
    for name, module in list(model.named_modules()):
        if getattr(module, "rope_type", None) == "longrope":
            model.long_ropes.append(_LongRope(module))
            model.set_submodule(name, model.long_ropes[-1])


def short_limit(model: Any) -> float:
    """The most tokens that a sequence may have before its frequencies change."""
    return min((rope.limit for rope in model.long_ropes), default=math.inf)


@contextmanager
def sequence_lengths(model: Any, lengths: Tensor) -> Iterator[None]:
    """`lengths` broadcasts to the model's input ids, and has the length of each one's sequence."""
    for rope in model.long_ropes:
        rope.lengths = lengths
    try:
        yield
    finally:
        for rope in model.long_ropes:
            rope.lengths = None
