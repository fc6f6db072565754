"""Faster matmuls on an x86 CPU, for frozen linear layers and for adapters.

In float32 torch sends them all to MKL, which is slower than oneDNN with few rows, and at any size
on AMD processors with AVX-512. bfloat16 goes to oneDNN already, but with few rows it spends as long
rearranging the weight as multiplying by it.
"""

import math
from functools import cache, reduce
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.pytorch_utils import Conv1D

from ray_rlhf.core import hardware
from ray_rlhf.core.internals.torch import (
    content_of,
    cpu_supports,
    handle,
    onednn_addmm,
    onednn_linear,
    onednn_prepack,
)

FEW_ROWS = 128
_TINY_WEIGHT, _SMALL_WEIGHT, _LARGE_WEIGHT = 2**15, 2**16, 2**19
_SUMMED_AT_ONCE = 4096
MOST_PREPACKED = 2**29  # parameters; a larger model is not worth a second copy


def use_fast_matmuls(layer: Any) -> None:
    """Any module but a plain linear layer is left as it is."""
    x86 = torch.backends.mkldnn.is_available() and cpu_supports("avx2")
    if x86 and hardware.device().type == "cpu" and type(layer) in (nn.Linear, Conv1D):
        if type(layer) is Conv1D and layer.weight.stride(0) != 1:  # the strides that oneDNN wants
            layer.weight.data = layer.weight.T.contiguous().T
        if layer.weight.dtype == torch.float32:
            # A method, since torch.compile would tell each layer's `partial` from the next one's.
            layer.forward, layer.prepacked = MethodType(_forward, layer), None
        elif layer.weight.dtype == torch.bfloat16:
            layer.forward, layer.prepacked = MethodType(_forward_in_bfloat16, layer), None


def centre_head(head: Any) -> None:
    """Have an output head in 16 bits subtract each row's mean logit before rounding.

    GPT-2's logits all lie near -100, where bfloat16 steps by 0.5, and Pythia's near 1,000, where
    float16 does. The softmax is unchanged.
    """
    head.forward, head.prepacked = MethodType(_forward_centred, head), None
    vars(head)["mean_row"] = head.weight.mean(0)


def _can_prepack(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_supports("avx512_bf16"))


def prepack(model: nn.Module, rows: int) -> None:
    """Store each frozen weight a second time, in oneDNN's blocked memory format.

    Otherwise every matmul first rearranges the weight, which dominates when there are few rows.
    """
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PREPACKED:
        return
    for layer in model.modules():
        # Skip quantised layers, which have another forward, and trainable ones, which have another
        # type.
        ours = getattr(layer.forward, "__func__", None) in _READ_PREPACKED
        if ours and type(layer) in (nn.Linear, Conv1D):
            weight = _weight(layer)
            if weight.is_cpu and _can_prepack(weight.dtype) and weight.numel() >= _SMALL_WEIGHT:
                vars(layer)["prepacked"] = handle(onednn_prepack(weight.contiguous(), rows))


def thin_matmul(x: Tensor, factor: Tensor) -> Tensor:
    """`x @ factor` for an adapter. Calling a CPU's library costs more than a tiny product does, so
    in a compiled block that becomes a sum, which joins the kernels around it.
    """
    if (
        torch.compiler.is_compiling()
        and x.is_cpu
        and _has_few_rows(x)
        and factor.numel() <= _TINY_WEIGHT
    ):
        return (x.float()[:, :, None] * factor.float()).sum(1).to(x.dtype)
    return x @ factor


def _has_few_rows(x: Tensor) -> bool:
    """While compiling, that must hold for every size that the block will serve."""
    return statically_known_true(math.prod(x.shape[:-1]) <= FEW_ROWS)


@cache
def _onednn_wins() -> tuple[bool, bool]:
    """Whether oneDNN is faster for large weights with many rows, and whether it always is."""
    return hardware.is_amd(), hardware.is_amd() and cpu_supports("avx512")


def _weight(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = _weight(layer)
    if weight.requires_grad or not x.numel():
        return nn.functional.linear(x, weight, layer.bias)
    plain = not (x.requires_grad or torch.compiler.is_compiling())  # an operator costs 20 µs
    return (_linear if plain else _frozen_linear)(x, weight, layer.bias, layer.prepacked)


def _forward_in_bfloat16(layer: Any, x: Tensor) -> Tensor:
    weight = _weight(layer)
    if torch.is_grad_enabled() or not _has_few_rows(x) or not x.numel():
        return nn.functional.linear(x, weight, layer.bias)
    if layer.prepacked is not None:
        return torch.ops.ray_rlhf.prepacked_linear(x, layer.prepacked, layer.bias, len(weight))
    # oneDNN rearranges only the second factor, so the weight should be the first.
    columns = x.flatten(0, -2).T
    y = weight @ columns if layer.bias is None else layer.bias[:, None].addmm(weight, columns)
    return y.T.contiguous().view(*x.shape[:-1], len(weight))


def _forward_centred(head: Any, hidden: Tensor) -> Tensor:
    rows, size = hidden.flatten(0, -2), len(head.weight)
    shift = -(rows.detach() @ head.mean_row)[:, None]
    if head.prepacked is None or torch.is_grad_enabled():
        logits = torch.addmm(shift, rows, head.weight.T)
    else:
        logits = onednn_addmm(shift.expand(-1, size), rows, content_of(head.prepacked))
    return logits.view(*hidden.shape[:-1], size)


_READ_PREPACKED = _forward, _forward_in_bfloat16, _forward_centred

# `custom_op` would add 20 µs to each call, which is a quarter of a small layer's time.
_OPERATOR = "ray_rlhf::prepacked_linear"
torch.library.define(_OPERATOR, "(Tensor x, Tensor weight, Tensor? bias, int outputs) -> Tensor")
torch.library.impl(_OPERATOR, "cpu", lambda x, w, bias, _: onednn_linear(x, content_of(w), bias))
torch.library.register_fake(_OPERATOR, lambda x, w, bias, size: x.new_empty(*x.shape[:-1], size))


@torch.library.custom_op("ray_rlhf::frozen_linear", mutates_args=())
def _frozen_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, prepacked: Tensor | None
) -> Tensor:
    return _linear(x, weight, bias, prepacked)


@torch.library.custom_op("ray_rlhf::frozen_linear_backward", mutates_args=())
def _input_gradient(upstream: Tensor, weight: Tensor) -> Tensor:
    _, always = _onednn_wins()
    # One float32 sum over a whole vocabulary would round its many small terms away.
    size = _SUMMED_AT_ONCE if len(weight) > 4 * _SUMMED_AT_ONCE else len(weight)
    blocks = zip(upstream.split(size, -1), weight.split(size), strict=True)
    parts = (onednn_linear(up, own.T) if always else up @ own for up, own in blocks)
    return reduce(Tensor.add_, parts)


_frozen_linear.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))
_input_gradient.register_fake(lambda up, weight: up.new_empty(*up.shape[:-1], weight.shape[1]))
_frozen_linear.register_autograd(
    lambda ctx, upstream: (_input_gradient(upstream, ctx.weight), None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "weight", inputs[1]),
)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, prepacked: Tensor | None) -> Tensor:
    if prepacked is not None:
        return onednn_linear(x, content_of(prepacked), bias)
    (with_many, always), few = _onednn_wins(), _has_few_rows(x)
    if few and not always and bias is None and weight.numel() < 4 * _LARGE_WEIGHT:
        return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
    if always or (weight.numel() >= _LARGE_WEIGHT and (few or with_many)):
        return onednn_linear(x, weight, bias)
    return nn.functional.linear(x, weight, bias)
