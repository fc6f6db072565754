"""Frozen float32 linear layers on oneDNN, for AMD processors with AVX-512.

torch gives float32 products to MKL, which runs them at half of oneDNN's rate on those. On Intel's
it is the faster of the two. bfloat16 goes to oneDNN already.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf import hardware


def use_onednn(model: nn.Module) -> None:
    suits = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_supported()
    if not suits or not hardware.is_amd() or hardware.device().type != "cpu":
        return
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    if weight.requires_grad or not x.numel():
        return nn.functional.linear(x, weight, layer.bias)
    return _FrozenLinear.apply(x, weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _linear(upstream, ctx.weight.T, None), None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
