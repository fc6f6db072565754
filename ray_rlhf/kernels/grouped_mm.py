"""Each run of rows times its own expert's matrix, by the best kernel that the device has.

torch has a real kernel only on sm90 and sm100 in bfloat16. Elsewhere it reads the runs' ends back
and loops over the experts, which no CUDA graph can hold. The choice is made inside an operator, so
torch.compile does not specialise on it.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.core.internals import transformers as internals
from ray_rlhf.kernels import packed_matmul as kernel


def grouped_mm(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """x's rows are sorted by expert, and `matrices` is [experts, inputs, outputs]."""
    return _grouped_mm(x.to(matrices.dtype), matrices, ends)


def choose_and_multiply(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not _torch_has_a_kernel(x, matrices):
        transposed = matrices.stride(2) == 1
        stored = matrices if transposed else matrices.mT
        arguments = x, stored, (), stored.shape, transposed, None, ends
        if kernel.serves(*arguments):
            return kernel.packed_matmul(*arguments)
    if _aligned(x, matrices):
        return internals.grouped_mm(x.contiguous(), matrices, ends)
    y = _product_like(x, matrices, ends)
    for matrix, run in zip(matrices, _runs(ends), strict=True):
        torch.mm(x[run], matrix, out=y[run])
    return y


_grouped_mm = torch.library.custom_op("ray_rlhf::grouped_mm", choose_and_multiply, mutates_args=())


@_grouped_mm.register_fake
def _product_like(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[2])


@torch.library.custom_op("ray_rlhf::grouped_outer_products", mutates_args=())
def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left[run].T @ right[run]` for each expert's run of rows."""
    has_operator = not left.is_cuda or torch.cuda.get_device_capability(left.device) >= (8, 0)
    if has_operator and _aligned(left, right):
        return torch.nn.functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    return torch.stack([left[run].T @ right[run] for run in _runs(ends)])


@_outer_products.register_fake
def _outer_products_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, matrices, ends = inputs
    ctx.by_output = matrices.stride(1) == 1
    ctx.save_for_backward(
        x if matrices.requires_grad else None, matrices if x.requires_grad else None, ends
    )


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, matrices, ends = ctx.saved_tensors
    of_x = None if matrices is None else _grouped_mm(upstream, matrices.mT, ends)
    if x is None:
        return of_x, None, None
    if ctx.by_output:  # a gradient in its parameter's layout needs no copy
        return of_x, _outer_products(upstream, x, ends).mT, None
    return of_x, _outer_products(x, upstream, ends), None


_grouped_mm.register_autograd(_backward, setup_context=_save)


def _torch_has_a_kernel(x: Tensor, matrices: Tensor) -> bool:
    if not x.is_cuda or x.dtype != torch.bfloat16 or not _aligned(x, matrices):
        return False
    return torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _aligned(*tensors: Tensor) -> bool:
    """torch takes only rows of a multiple of 16 bytes."""
    return all(tensor.shape[-1] * tensor.element_size() % 16 == 0 for tensor in tensors)


def _runs(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
