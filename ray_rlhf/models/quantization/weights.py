"""Frozen weights in NF4 or int8. Every call of bitsandbytes is in this file.

Its own layers are not used. On some CPUs one pass of a `Linear4bit` in `eval()` repacks its weight
and spoils later gradients, and `Linear8bitLt` rounds its inputs by what else is in the batch.
"""

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError
from ray_rlhf.kernels.packed_matmul import BLOCK, OUTER_BLOCK, Scales
from ray_rlhf.models.experts import expert_matrices, expert_weights
from ray_rlhf.models.loading.lazy import set_parameter, stored_codes, transformed
from ray_rlhf.models.modules import matrix_of, quantizable, set_matrix

_MOST_VALUES = 2**31  # its CUDA kernels count in 32 bits
# Values to quantise at once. On a CPU, that takes 14 bytes for each.
_AT_ONCE_CPU, _AT_ONCE_GPU = 2**19, 2**28


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes without `kernels`, with which it may download and run a hub kernel."""
    real = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes
    finally:
        sys.modules.pop("kernels")
        sys.modules.update({"kernels": real} if real else {})
    return bitsandbytes


@cache
def _scale_codes() -> Tensor:
    """The 8-bit values of scales. bitsandbytes' own copy stays on the device that it last met."""
    return bitsandbytes().functional.create_dynamic_map()


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of [outputs, inputs], or the stacked matrices of a mixture's experts."""

    codes: Tensor
    scales: tuple[Tensor, ...]  # the fields of `Scales` that this kind has
    dtype: torch.dtype
    shape: torch.Size
    fp4: bool = False  # its 4-bit codes are FP4's, as a checkpoint may have them, and not NF4's

    @classmethod
    def of(cls, matrix: Tensor, settings: ModelSettings, shapes_only: bool = False) -> Self:
        """On this process's device or, with `shapes_only`, on the meta device."""
        ops, rows = bitsandbytes().functional, matrix.detach().flatten(0, -2).contiguous()
        device = torch.device("meta") if shapes_only else hardware.device()
        size = _AT_ONCE_CPU if device.type == "cpu" else _AT_ONCE_GPU
        if settings.quantization == "int8":
            parts = (chunk.to(device).half() for chunk in rows.split(max(size // rows.shape[1], 1)))
            codes, sizes, _ = zip(*map(ops.int8_vectorwise_quant, parts), strict=True)
            return cls(torch.cat(codes), (torch.cat(sizes),), matrix.dtype, matrix.shape)
        parts = (chunk.to(device) for chunk in rows.flatten().split(size))
        quantized = (ops.quantize_4bit(part, blocksize=BLOCK, quant_type="nf4") for part in parts)
        codes, states = zip(*quantized, strict=True)
        own, levels = torch.cat([state.absmax for state in states]), states[0].code
        scales: tuple[Tensor, ...] = own, levels
        if settings.double_quantization:
            offset = own.mean()
            own, outer = ops.quantize_blockwise(own - offset, _scale_codes(), blocksize=OUTER_BLOCK)
            scales = own, levels, outer.code, outer.absmax, offset
        return cls(torch.cat(codes), scales, matrix.dtype, matrix.shape)

    def matrix(self) -> Tensor:
        ops = bitsandbytes().functional
        if self.codes.dtype != torch.int8:
            rows = ops.dequantize_4bit(self.codes, self._nf4_state())
        elif self.codes.is_cuda:  # one pass, where bitsandbytes makes two matrices in float32
            rows = torch.empty_like(self.codes, dtype=self.dtype)
            torch.mul(self.codes, self.scales[0][:, None] * (1 / 127), out=rows)
        else:
            rows = ops.int8_vectorwise_dequant(self.codes, self.scales[0]).to(self.dtype)
        return rows.view(self.shape)

    @property
    def has_library_kernel(self) -> bool:
        """On a GPU, bitsandbytes multiplies by one NF4 matrix whose rows are whole blocks."""
        nf4_matrix = self.codes.dtype != torch.int8 and len(self.shape) == 2
        return nf4_matrix and self.codes.is_cuda and self.shape[1] % BLOCK == 0

    def by_library_kernel(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ matrix.T + bias`. It unpacks first where its authors measured that to be faster."""
        return bitsandbytes().matmul_4bit(x, self.codes, self._nf4_state(), bias=bias)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same with `change(tensor)` in place of each tensor that it holds."""
        return replace(self, codes=change(self.codes), scales=tuple(map(change, self.scales)))

    def _nf4_state(self) -> Any:
        state, scales = bitsandbytes().functional.QuantState, Scales(*self.scales)
        outer = None
        if scales.outer is not None:
            outer = state(
                scales.outer, code=scales.own_levels, blocksize=OUTER_BLOCK, dtype=torch.float32
            )
        count, width = self.shape.numel(), self.shape[-1]
        # With AVX-512, bitsandbytes takes the wrong scales for a row that starts within a block.
        rows = 1 if width % BLOCK else count // width
        return state(
            scales.own,
            shape=torch.Size([rows, count // rows]),
            code=scales.levels,
            blocksize=BLOCK,
            quant_type="fp4" if self.fp4 else "nf4",
            dtype=self.dtype,
            offset=scales.offset,
            state2=outer,
        )

    def __deepcopy__(self, _: Any) -> Self:
        return self


def quantized_experts(model: nn.Module, settings: ModelSettings) -> list[str]:
    wanted = settings.quantization != "none" and settings.quantize_experts
    paths = expert_weights(model) if wanted else []
    if any(expert_matrices(model, path).numel() >= _MOST_VALUES for path in paths):
        raise InputError(
            "a block's experts have more weights than bitsandbytes can count; set "
            "model.quantize_experts=false, or model.quantization=none"
        )
    return paths


def placeholder(like: Tensor) -> Tensor:
    """It takes no memory, and serves blocks that look up a weight's shape or dtype."""
    value = math.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=hardware.device()).expand(like.shape)


def round_weights(
    model: hf.PreTrainedModel, settings: ModelSettings, apart_from: Collection[str] = ()
) -> None:
    """Give plain layers exactly the weights that quantised ones would compute with."""

    def rounded(matrix: Tensor) -> Tensor:
        return transformed(matrix, lambda m: QuantizedWeight.of(m, settings).matrix(), matrix.dtype)

    for path, layer in quantizable(model).items() if settings.quantization != "none" else ():
        if path not in apart_from and not stored_codes(layer.weight):
            set_matrix(layer, rounded(matrix_of(layer)))
    for path in quantized_experts(model, settings):
        set_parameter(model, path, rounded(model.get_parameter(path)))
