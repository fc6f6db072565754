"""A packed batch: segments end to end in one row, with no padding and each shared prefix once."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models.attention import flash
from ray_rlhf.models.attention.registry import (
    Attend,
    Attention,
    Kernel,
    Layer,
    TokenRun,
    inputs_with_attention,
)
from ray_rlhf.models.attention.tiled import TiledKernel
from ray_rlhf.models.recurrent.packed import PackedRecurrence, StateRun
from ray_rlhf.text.prefixes import Segment


class PackedAttention(Attention):
    """Causal attention for runs of tokens: FlashAttention where it serves, and else tiles.

    `other_runs` are for the layers with a sliding window (True) or without, and need not be causal.
    """

    def __init__(
        self, runs: Sequence[TokenRun], other_runs: Mapping[bool, Sequence[TokenRun]] | None = None
    ) -> None:
        self.runs, self.other_runs = runs, other_runs or {}
        self._kernels: dict[Hashable, Any] = {}

    def kernel(self, layer: Layer, like: Tensor) -> Kernel:
        kind = layer._replace(number=0), like.dtype
        if kind not in self._kernels:
            runs = self.other_runs.get(bool(layer.window), self.runs)
            if all(run.causal for run in runs) and flash.serves(layer, like):
                self._kernels[kind] = flash.FlashKernel.of(runs, layer.window, like.device)
            else:
                self._kernels[kind] = TiledKernel.of(runs, layer, like)
        return self._kernels[kind]


class PackedBatch:
    """Segments go in, each after its parent. `inputs` are for the model, and include `attend`."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        starts = accumulate((len(segment.ids) for segment in segments), initial=0)
        self._starts = dict(zip(segments, starts, strict=False))
        self.ids = torch.tensor([[token for own in segments for token in own.ids]], device=device)
        positions = np.concatenate([np.arange(own.start, own.end) for own in segments])
        self.positions = torch.from_numpy(positions)[None].to(device)
        self.attend = PackedAttention(
            [TokenRun(len(own.ids), self.indices(own)) for own in segments]
        )

    @cached_property
    def recurrence(self) -> PackedRecurrence:
        """For a hybrid's mixers. Each segment starts from its parent's last state."""
        parents = {segment.parent for segment in self._starts}
        states: dict[Segment | None, int] = {
            segment: number for number, segment in enumerate(self._starts) if segment in parents
        }
        runs = [
            StateRun(len(own.ids), states.get(own.parent), states.get(own)) for own in self._starts
        ]
        return PackedRecurrence(runs, self.ids.device)

    def inputs(self, attend: Attend | None = None) -> dict[str, Any]:
        return inputs_with_attention(attend or self.attend, self.ids, self.positions)

    def indices(self, last: Segment) -> np.ndarray:
        """Where the tokens of a sequence are in the row, up to the end of `last`."""
        return np.concatenate([self._starts[own] + np.arange(len(own.ids)) for own in last.path])
