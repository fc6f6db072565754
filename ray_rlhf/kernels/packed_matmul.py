"""A matmul for few rows, which reads each weight as it is stored: in NF4, in int8 or plain.

It serves a linear layer, and a mixture's experts. The host reads nothing, so a CUDA graph holds
it, and the matrices of experts that have no tokens are not read.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ray_rlhf.kernels.self_check import SelfCheck

BLOCK, OUTER_BLOCK = 64, 256  # NF4 weights that share a scale, and scales that share one
# For each matrix. With more rows, arithmetic takes longer than unpacking, and cuBLAS does it
# faster. Before sm80, Triton uses no tensor cores.
_MOST_ROWS, _MOST_ROWS_BEFORE_SM80 = 256, 16


class Scales(NamedTuple):
    """What turns codes into weights. Operators take the leading fields that are set, as a list.

    Plain weights have none of them, int8 has one, NF4 two, and double quantisation all five.
    """

    own: Tensor | None = None  # the largest magnitude in each int8 row, or in each NF4 block
    levels: Tensor | None = None  # the value of each 4-bit code
    own_levels: Tensor | None = None  # the value of each 8-bit code in `own`
    outer: Tensor | None = None  # `own_levels[own] * outer + offset` is a block's scale
    offset: Tensor | None = None


def serves(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    shape: Sequence[int],
    transposed: bool,
    bias: Tensor | None,
    ends: Tensor | None,
) -> bool:
    """Whether the kernel works for these arguments, and is the right choice for so many rows."""
    if not x.is_cuda or not x.numel():
        return False
    tensor_cores = torch.cuda.get_device_capability(x.device) >= (8, 0)
    most = _MOST_ROWS if tensor_cores else _MOST_ROWS_BEFORE_SM80
    if x.numel() // x.shape[-1] > most * math.prod(shape[:-2]):
        return False
    # A smaller matrix with the same remainders runs the same compiled kernel.
    small = (min(size, 8 * BLOCK + size % BLOCK) for size in shape[-2:])
    kind = len(scales), transposed, bias is not None, ends is not None
    return check.passes(*small, *kind, x.dtype, x.device)


@torch.library.custom_op("ray_rlhf::packed_matmul", mutates_args=())
def packed_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    shape: Sequence[int],
    transposed: bool,
    bias: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    """`x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`. On a GPU, ask `serves` first.

    `codes` and `scales` hold a contiguous matrix of this `shape`. With `ends` they hold one matrix
    for each expert, x's rows are sorted by expert, and `ends` says where each expert's rows end.
    """
    matrix = _unpacked(codes, Scales(*scales), shape).to(x.dtype).float()
    matrix = matrix if transposed else matrix.mT
    if ends is None:
        y = x.float() @ matrix
    else:
        runs = enumerate(pairwise([0, *ends.tolist()]))
        y = torch.cat([x[start:end].float() @ matrix[expert] for expert, (start, end) in runs])
    return (y if bias is None else y + bias).to(x.dtype)


@packed_matmul.register_fake
def product_like(
    x: Tensor, codes: Tensor, scales: object, shape: Sequence[int], transposed: bool, *_: object
) -> Tensor:
    """An empty tensor of the result's shape."""
    return x.new_empty(*x.shape[:-1], shape[-1] if transposed else shape[-2])


@packed_matmul.register_kernel("cuda")
def _launch(*arguments: object) -> Tensor:
    from ray_rlhf.kernels import triton_matmul

    return triton_matmul.launch(*arguments)  # type: ignore[arg-type]


def _unpacked(codes: Tensor, scales: Scales, shape: Sequence[int]) -> Tensor:
    own, levels, own_levels, outer, offset = scales
    if own is None:
        return codes
    if levels is None:
        return (codes.view(len(own), -1) * (own[:, None] / 127)).view(shape)
    if own_levels is not None and outer is not None and offset is not None:
        own = own_levels[own.int()] * outer.repeat_interleave(OUTER_BLOCK)[: len(own)] + offset
    count = math.prod(shape)
    halves = torch.stack([codes >> 4, codes & 15], -1).flatten()[:count]
    return (levels[halves.int()] * own.repeat_interleave(BLOCK)[:count]).view(shape)


def _compare(
    height: int,
    width: int,
    scale_count: int,
    transposed: bool,
    biased: bool,
    grouped: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """With few rows and with many, which also compiles every tile size that a run may need."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def random_bytes(count: int) -> Tensor:
        return torch.randint(256, (count,), generator=generator, dtype=torch.uint8)

    def moved(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(device)

    shape = [3, height, width] if grouped else [height, width]
    count = math.prod(shape)
    blocks = math.ceil(count / BLOCK)
    if scale_count == 0:
        codes, scales = normal(*shape).to(dtype), []
    elif scale_count == 1:
        codes, scales = random_bytes(count).view(torch.int8), [normal(count // width)]
    else:
        codes, scales = random_bytes(math.ceil(count / 2)), [normal(blocks), normal(16)]
    if scale_count > 2:
        outer = normal(math.ceil(blocks / OUTER_BLOCK))
        scales = [random_bytes(blocks), normal(16), normal(256), outer, normal()]
    inputs, outputs = (height, width) if transposed else (width, height)
    bias = (inputs**0.5 * normal(outputs)).to(dtype) if biased else None
    weights = moved(codes), [*map(moved, scales)], shape, transposed, moved(bias)
    for rows in 3, 90:
        x = normal(rows, inputs).to(dtype)
        ends = torch.tensor([1, 1, rows], dtype=torch.int32) if grouped else None
        plain = packed_matmul(x, codes, scales, shape, transposed, bias, ends)
        yield packed_matmul(moved(x), *weights, moved(ends)), plain


check = SelfCheck("Triton kernel for quantised layers and experts", _compare)
