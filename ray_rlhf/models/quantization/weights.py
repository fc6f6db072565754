"""Frozen layers in NF4 or int8. All that is particular to bitsandbytes is in this file.

Its own layers are not used. On some CPUs one pass of a `Linear4bit` in `eval()` repacks its weight
and spoils later gradients, and `Linear8bitLt` rounds its inputs by what else is in the batch.
"""

import math
import sys
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf import hardware
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.errors import InputError
from ray_rlhf.internals.transformers import grouped_mm
from ray_rlhf.models.experts import GroupedLinear, expert_matrices, expert_weights
from ray_rlhf.models.lazy import set_parameter, transformed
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
    scales: Any  # NF4's `QuantState`, or each row's largest magnitude
    dtype: torch.dtype
    shape: torch.Size

    @classmethod
    def of(cls, matrix: Tensor, settings: ModelSettings, shapes_only: bool = False) -> Self:
        """On this process's device or, with `shapes_only`, on the meta device."""
        ops, rows = bitsandbytes().functional, matrix.detach().flatten(0, -2).contiguous()
        device = torch.device("meta") if shapes_only else hardware.device()
        size = _AT_ONCE_CPU if device.type == "cpu" else _AT_ONCE_GPU
        if settings.quantization == "int8":
            parts = (one.to(device).half() for one in rows.split(max(size // rows.shape[1], 1)))
            codes, sizes, _ = zip(*map(ops.int8_vectorwise_quant, parts), strict=True)
            return cls(torch.cat(codes), torch.cat(sizes), matrix.dtype, matrix.shape)
        parts = (one.to(device) for one in rows.flatten().split(size))
        codes, states = zip(*(ops.quantize_4bit(p, quant_type="nf4") for p in parts), strict=True)
        scales = states[0]
        scales.shape, scales.absmax = rows.shape, torch.cat([one.absmax for one in states])
        if settings.double_quantization:
            scales.nested, scales.offset = True, scales.absmax.mean()
            rest = scales.absmax - scales.offset
            scales.absmax, scales.state2 = ops.quantize_blockwise(
                rest, _scale_codes(), blocksize=256
            )
        return cls(torch.cat(codes), scales, matrix.dtype, matrix.shape)

    def matrix(self) -> Tensor:
        ops = bitsandbytes().functional
        if self.codes.dtype == torch.int8:
            rows = ops.int8_vectorwise_dequant(self.codes, self.scales).to(self.dtype)
        else:
            rows = ops.dequantize_4bit(self.codes, self.scales)
        return rows.view(self.shape)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same with `change(tensor)` in place of each tensor that it holds."""

        def changed(part: Any) -> Any:
            if isinstance(part, bitsandbytes().functional.QuantState):
                part = copy(part)
                vars(part).update({name: changed(one) for name, one in vars(part).items()})
            return change(part) if isinstance(part, Tensor) else part

        return replace(self, codes=change(self.codes), scales=changed(self.scales))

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


def install(layer: Any, quantized: QuantizedWeight) -> None:
    """Make a linear layer, or a layer of experts, compute with this in place of its weight."""
    layer.quantized = quantized
    layer.forward = partial(_experts if isinstance(layer, GroupedLinear) else _forward, layer)
    layer.weight = nn.Parameter(placeholder(layer.weight), requires_grad=False)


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
        if path not in apart_from:
            set_matrix(layer, rounded(matrix_of(layer)))
    for path in quantized_experts(model, settings):
        set_parameter(model, path, rounded(model.get_parameter(path)))


def _forward(layer: Any, x: Tensor) -> Tensor:
    quantized = layer.quantized
    if x.is_cuda and quantized.codes.dtype != torch.int8:  # NF4 has a fused kernel for decoding
        return bitsandbytes().matmul_4bit(x, quantized.codes, quantized.scales, bias=layer.bias)
    return _QuantizedLinear.apply(x, quantized, layer.bias)


def _experts(layer: Any, x: Tensor, ends: Tensor) -> Tensor:
    return _QuantizedExperts.apply(x, layer, ends)


class _QuantizedLinear(torch.autograd.Function):
    """Dequantises again in the backward pass, so the full matrix is never saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, quantized: QuantizedWeight, bias: Tensor | None) -> Tensor:
        ctx.quantized = quantized
        return nn.functional.linear(x, quantized.matrix(), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ ctx.quantized.matrix(), None, None


class _QuantizedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, ends: Tensor) -> Tensor:
        ctx.layer, ctx.ends = layer, ends
        return grouped_mm(x, layer.by_input(layer.quantized.matrix()), ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        matrices = ctx.layer.by_input(ctx.layer.quantized.matrix()).mT
        return grouped_mm(upstream.contiguous(), matrices, ctx.ends), None, None
