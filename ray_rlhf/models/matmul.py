"""Frozen float32 linear layers on an x86 CPU, each product by the library that is fastest at it.

torch gives them all to MKL, which is slow with few rows, and on AMD processors with AVX-512 at any
size. bfloat16 goes to oneDNN already.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf import hardware

_FEW_ROWS, _SMALL_WEIGHT, _LARGE_WEIGHT = 128, 2**16, 2**19
MOST_PREPACKED = 2**29  # parameters; a larger model is not worth a second copy


def choose_products(model: nn.Module) -> None:
    x86 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    for layer in model.modules() if x86 and hardware.device().type == "cpu" else ():
        if type(layer) is Conv1D:  # the same numbers, laid out as oneDNN wants them
            weight = layer.get_parameter("weight")
            weight.data = weight.T.contiguous().T
        if type(layer) in (nn.Linear, Conv1D) and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)


def prepack(model: nn.Module, rows: int) -> None:
    """Keep each frozen weight a second time, in the layout that oneDNN multiplies from.

    Otherwise each product rearranges the weight first, which is slow beside a product of few rows.
    """
    if sum(one.numel() for one in model.parameters()) > MOST_PREPACKED:
        return
    for layer in model.modules():
        # A quantised layer has another forward, and one whose own weights train another type.
        ours = getattr(layer.forward, "func", None) is _forward
        if ours and type(layer) in (nn.Linear, Conv1D) and _weight(layer).numel() >= _SMALL_WEIGHT:
            weight = _weight(layer).contiguous()
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            layer.forward = partial(_forward, layer, packed=packed)


@cache
def _onednn_wins() -> tuple[bool, bool]:
    """With large weights and many rows; with everything."""
    return hardware.is_amd(), hardware.is_amd() and torch.cpu._is_avx512_supported()


def _weight(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _forward(layer: Any, x: Tensor, packed: Tensor | None = None) -> Tensor:
    weight = _weight(layer)
    if weight.requires_grad or not x.numel() or torch.compiler.is_compiling():
        return nn.functional.linear(x, weight, layer.bias)
    return (_FrozenLinear.apply if x.requires_grad else _linear)(x, weight, layer.bias, packed)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(x, weight, *rest)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _, always = _onednn_wins()
        gradient = _onednn(upstream, ctx.weight.T) if always else upstream @ ctx.weight
        return gradient, None, None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, packed: Tensor | None) -> Tensor:
    if packed is not None:
        return _onednn(x, packed, bias)
    (with_many, always), few = _onednn_wins(), x.numel() <= _FEW_ROWS * x.shape[-1]
    if few and not always and bias is None and weight.numel() < 4 * _LARGE_WEIGHT:
        return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
    if always or (weight.numel() >= _LARGE_WEIGHT and (few or with_many)):
        return _onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
