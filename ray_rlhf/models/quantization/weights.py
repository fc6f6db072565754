"""Frozen linear layers in NF4 or int8. All that is particular to bitsandbytes is in this file.

Its own layers are not used. On some CPUs one pass of a `Linear4bit` in `eval()` repacks its weight
and spoils later gradients, and `Linear8bitLt` rounds its inputs by what else is in the batch.
"""

import math
import sys
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf import hardware
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.models.modules import matrix_of, quantizable, set_matrix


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


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of [outputs, inputs]."""

    codes: Tensor
    scales: Any  # NF4's `QuantState`, or each row's largest magnitude
    dtype: torch.dtype

    @classmethod
    def of(cls, matrix: Tensor, settings: ModelSettings) -> Self:
        ops, matrix = bitsandbytes().functional, matrix.detach().contiguous()
        if settings.quantization == "int8":
            codes, scales, _ = ops.int8_vectorwise_quant(matrix.half())
        else:
            twice = settings.double_quantization
            codes, scales = ops.quantize_4bit(matrix, quant_type="nf4", compress_statistics=twice)
        return cls(codes, scales, matrix.dtype)

    def matrix(self) -> Tensor:
        ops = bitsandbytes().functional
        if self.codes.dtype == torch.int8:
            return ops.int8_vectorwise_dequant(self.codes, self.scales).to(self.dtype)
        return ops.dequantize_4bit(self.codes, self.scales).view(self.scales.shape)

    def __deepcopy__(self, _: Any) -> Self:
        return self


def quantize(model: hf.PreTrainedModel, settings: ModelSettings) -> None:
    """Move each layer to the device as it is quantised, so that it never holds the whole model."""
    for layer in quantizable(model).values() if settings.quantization != "none" else ():
        layer.quantized = QuantizedWeight.of(matrix_of(layer).to(hardware.device()), settings)
        layer.forward = partial(_forward, layer)
        # A placeholder that takes no memory, for blocks that look up the weight's shape or dtype.
        blank = layer.quantized.codes.new_full((), math.nan, dtype=layer.weight.dtype)
        layer.weight = nn.Parameter(blank.expand(layer.weight.shape), requires_grad=False)


def dequantize(model: hf.PreTrainedModel) -> None:
    """Plain layers on the CPU, with exactly the weights that the quantised ones computed with."""
    for layer in model.modules():
        if isinstance(quantized := getattr(layer, "quantized", None), QuantizedWeight):
            set_matrix(layer, quantized.matrix().cpu())
            del layer.quantized, layer.forward


def _forward(layer: Any, x: Tensor) -> Tensor:
    quantized = layer.quantized
    if x.is_cuda and quantized.codes.dtype != torch.int8:  # NF4 has a fused kernel for decoding
        return bitsandbytes().matmul_4bit(x, quantized.codes, quantized.scales, bias=layer.bias)
    return _QuantizedLinear.apply(x, quantized, layer.bias)


class _QuantizedLinear(torch.autograd.Function):
    """Dequantises again in the backward pass, so the full matrix is never saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, quantized: QuantizedWeight, bias: Tensor | None) -> Tensor:
        ctx.quantized = quantized
        return nn.functional.linear(x, quantized.matrix(), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ ctx.quantized.matrix(), None, None
