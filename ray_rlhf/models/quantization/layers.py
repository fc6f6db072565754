"""Linear layers and experts that compute with a quantised weight.

Each is one operator, whose arguments are tensors and constants. It chooses its kernel inside, by
the device and the number of rows, so one compiled block serves every layer and every batch.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ray_rlhf.kernels import packed_matmul as kernel
from ray_rlhf.kernels.grouped_mm import grouped_mm
from ray_rlhf.models.experts import GroupedLinear
from ray_rlhf.models.quantization.weights import QuantizedWeight, placeholder


def install(layer: Any, quantized: QuantizedWeight) -> None:
    """Make a linear layer, or a layer of experts, compute with this in place of its weight."""
    layer.quantized = quantized
    # A method, since torch.compile would tell each layer's `partial` from the next layer's.
    layer.forward = MethodType(_experts if isinstance(layer, GroupedLinear) else _linear, layer)
    layer.weight = nn.Parameter(placeholder(layer.weight), requires_grad=False)


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight = layer.quantized
    return _matmul(
        x, weight.codes, weight.scales, weight.shape, False, layer.bias, None, weight.fp4
    )


def _experts(layer: Any, x: Tensor, ends: Tensor) -> Tensor:
    weight = layer.quantized
    x = x.to(weight.dtype)
    return _matmul(
        x, weight.codes, weight.scales, weight.shape, layer.transposed, None, ends, False
    )


def choose_and_multiply(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    shape: Sequence[int],
    transposed: bool,
    bias: Tensor | None,
    ends: Tensor | None,
    fp4: bool,
) -> Tensor:
    """The same product as `packed_matmul`. For many rows, and on a CPU, the matrix is unpacked."""
    weight = QuantizedWeight(codes, tuple(scales), x.dtype, torch.Size(shape), fp4)
    if weight.has_library_kernel and not transposed:
        return weight.by_library_kernel(x, bias).contiguous()
    arguments = x, codes, scales, shape, transposed, bias, ends
    if kernel.serves(*arguments):
        return kernel.packed_matmul(*arguments)
    if ends is None and not transposed:
        return nn.functional.linear(x, weight.matrix(), bias).contiguous()
    by_input = weight.matrix() if transposed else weight.matrix().mT
    y = (x @ by_input).contiguous() if ends is None else grouped_mm(x, by_input, ends)
    return y if bias is None else y + bias


_matmul = torch.library.custom_op(
    "ray_rlhf::quantized_matmul", choose_and_multiply, mutates_args=()
)
_matmul.register_fake(kernel.product_like)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.shape, ctx.transposed, bias, ends, ctx.fp4 = inputs
    ctx.trains_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(ends, codes, *scales)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    """It multiplies by the codes again, so the full matrix is never saved."""
    ends, codes, *scales = ctx.saved_tensors
    of_x = _matmul(upstream, codes, scales, ctx.shape, not ctx.transposed, None, ends, ctx.fp4)
    of_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0) if ctx.trains_bias else None
    return of_x, None, [None] * len(scales), None, None, of_bias, None, None


_matmul.register_autograd(_backward, setup_context=_save)
