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
from ray_rlhf.models.anatomy import head_modules, is_linear, matrix_of, set_matrix


@cache
def bitsandbytes() -> Any:
    """On some CPUs, importing it fetches a kernel from the hub and runs it, unless it cannot."""
    real = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes
    finally:
        sys.modules.pop("kernels")
        sys.modules.update({"kernels": real} if real else {})
    return bitsandbytes


@dataclass(frozen=True)
class Packed:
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


def quantizable(model: hf.PreTrainedModel) -> dict[str, Any]:
    """As in transformers: not the heads, nor the layers that a model wants in full precision."""
    heads = [model.get_output_embeddings(), *head_modules(model).values()]
    spared = {module for head in heads if head is not None for module in head.modules()}
    precise = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return {
        name: layer
        for name, layer in model.named_modules()
        if is_linear(layer) and layer not in spared and not precise & set(name.split("."))
        if type(layer).__name__.endswith(("Linear", "Conv1D"))  # a router does more than multiply
    }


def quantize(model: hf.PreTrainedModel, settings: ModelSettings) -> None:
    """Layer by layer onto this process's device, which so never holds the whole."""
    for layer in quantizable(model).values() if settings.quantization != "none" else ():
        layer.packed = Packed.of(matrix_of(layer).to(hardware.device()), settings)
        layer.forward = partial(_forward, layer)
        # It takes no memory, and has the shape and dtype that some blocks look up.
        blank = layer.packed.codes.new_full((), math.nan, dtype=layer.weight.dtype)
        layer.weight = nn.Parameter(blank.expand(layer.weight.shape), requires_grad=False)


def dequantize(model: hf.PreTrainedModel) -> None:
    """Plain layers on the CPU, with exactly the weights that the quantised ones computed with."""
    for layer in model.modules():
        if isinstance(packed := getattr(layer, "packed", None), Packed):
            set_matrix(layer, packed.matrix().cpu())
            del layer.packed, layer.forward


def _forward(layer: Any, x: Tensor) -> Tensor:
    packed = layer.packed
    if x.is_cuda and packed.codes.dtype != torch.int8:  # which has a fused kernel for decoding
        return bitsandbytes().matmul_4bit(x, packed.codes, packed.scales, bias=layer.bias)
    return _Product.apply(x, packed, layer.bias)


class _Product(torch.autograd.Function):
    """The matrix is unpacked again for the backward pass, and so is never kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        ctx.packed = packed
        return nn.functional.linear(x, packed.matrix(), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ ctx.packed.matrix(), None, None
