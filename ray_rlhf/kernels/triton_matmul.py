"""The Triton kernels of `packed_matmul`.

A program multiplies a tile of rows by a tile of outputs, and unpacks its weights in registers.
Where that gives a linear layer too few programs to fill a GPU, the inputs are split over several,
and a second kernel adds their results.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ray_rlhf.kernels.packed_matmul import BLOCK, OUTER_BLOCK, Scales

_ENOUGH_PROGRAMS = 512  # about four on each multiprocessor of an H100
_FEWEST_INPUTS_IN_A_SPLIT = 256
_SUMMED_AT_ONCE = 512
_BLOCK, _OUTER_BLOCK = tl.constexpr(BLOCK), tl.constexpr(OUTER_BLOCK)


def launch(
    x: Tensor,
    codes: Tensor,
    scales: Sequence[Tensor],
    shape: Sequence[int],
    transposed: bool,
    bias: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    height, width = shape[-2:]
    inputs, outputs = (height, width) if transposed else (width, height)
    if x.shape[-1] != inputs:
        raise ValueError(f"rows of {x.shape[-1]} values cannot multiply a matrix of {shape}")
    rows, experts = x.numel() // inputs, 1 if ends is None else len(ends)
    most_rows, most_inputs = (64, 128) if _on_tensor_cores(x) else (32, 64)  # or registers spill
    row_tile = 16 if rows <= 16 * experts else most_rows
    output_tile, input_tile = _tile(outputs, 64), _tile(inputs, most_inputs)
    whole_blocks = width % BLOCK == 0
    if Scales(*scales).levels is not None and not whole_blocks:
        input_tile = 16  # each weight then loads a scale of its own
    row_tiles, output_tiles = triton.cdiv(rows, row_tile), triton.cdiv(outputs, output_tile)
    splits = 1
    if ends is None:
        # The splits' float32 results must also stay small beside the weights.
        worthwhile = inputs // max(_FEWEST_INPUTS_IN_A_SPLIT, 8 * rows)
        splits = max(min(_ENOUGH_PROGRAMS // (row_tiles * output_tiles), worthwhile), 1)
    else:  # each expert's last tile may be partly empty
        row_tiles = min(row_tiles + experts - 1, rows)

    y = x.new_empty(*x.shape[:-1], outputs)
    parts = x.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32)
    _multiply[row_tiles, output_tiles, splits](
        *(x.contiguous(), codes.contiguous(), *Scales(*scales), bias, ends, y, parts),
        *(rows, experts, inputs, outputs),
        TRANSPOSED=transposed,
        WHOLE_BLOCKS=whole_blocks,
        EXPERT_TILE=max(triton.next_power_of_2(experts), 512),
        ROW_TILE=row_tile,
        INPUT_TILE=input_tile,
        OUTPUT_TILE=output_tile,
        num_stages=3,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _add_splits[(triton.cdiv(y.numel(), _SUMMED_AT_ONCE),)](
            parts, y, y.numel(), splits, _SUMMED_AT_ONCE, enable_fp_fusion=True
        )
    return y


def _on_tensor_cores(x: Tensor) -> bool:
    if x.dtype == torch.float32:
        return False
    interpreted = x.is_cpu
    return interpreted or triton.runtime.driver.active.get_current_target().arch not in (70, 75)


def _tile(size: int, most: int) -> int:
    """`tl.dot` takes powers of two from 16."""
    return min(max(triton.next_power_of_2(size), 16), most)


@triton.jit(do_not_specialize=["rows", "experts"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    own: tl.tensor,  # this and the next six may be None, which is known when compiling
    levels: tl.tensor,
    own_levels: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TRANSPOSED: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
) -> None:
    # Programs that read the same weights are neighbours, so all but one find them in the cache.
    tile, first_output = tl.program_id(0), tl.program_id(1) * OUTPUT_TILE
    split, splits = tl.program_id(2), tl.num_programs(2)
    if ends is None:
        expert, first_row, end_row = tl.full([], 0, tl.int32), tile * ROW_TILE, rows
    else:
        expert, first_row, end_row = _find_expert(ends, experts, tile, EXPERT_TILE, ROW_TILE)
    if first_row >= end_row:
        return
    # Stacked matrices may have more than 2**31 values, so offsets are in 64 bits.
    expert = expert.to(tl.int64)
    own_rows = (first_row + tl.arange(0, ROW_TILE)).to(tl.int64)
    own_outputs = first_output + tl.arange(0, OUTPUT_TILE)
    in_rows, in_outputs = own_rows < end_row, own_outputs < outputs

    # The product is taken transposed. The weights are then the left operand, which tensor cores
    # take from registers, and the rows lie on the axis that may be short.
    product = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    turns = tl.cdiv(inputs, INPUT_TILE)
    for turn in range(turns * split // splits, turns * (split + 1) // splits):
        own_inputs = turn * INPUT_TILE + tl.arange(0, INPUT_TILE)
        in_inputs = own_inputs < inputs
        values = tl.load(
            x + own_rows[None, :] * inputs + own_inputs[:, None],
            in_rows[None, :] & in_inputs[:, None],
            0.0,
        )
        if TRANSPOSED:
            lines, in_lines = expert * inputs + own_inputs, in_inputs
            first, width = first_output, outputs
        else:
            lines, in_lines = expert * outputs + own_outputs, in_outputs
            first, width = turn * INPUT_TILE, inputs
        weights = _weights(
            codes,
            own,
            levels,
            own_levels,
            outer,
            offset,
            lines[:, None],
            in_lines[:, None],
            first,
            width,
            OUTPUT_TILE if TRANSPOSED else INPUT_TILE,
            WHOLE_BLOCKS,
        ).to(values.dtype)
        if TRANSPOSED:
            weights = tl.trans(weights)
        product = tl.dot(weights, values, product, input_precision="ieee")

    if bias is not None:
        biases = tl.load(bias + own_outputs, in_outputs, 0.0).to(tl.float32)
        product += tl.where(split == 0, biases, 0.0)[:, None]
    places = (split * rows + own_rows[None, :]) * outputs + own_outputs[:, None]
    inside = in_rows[None, :] & in_outputs[:, None]
    if splits == 1:
        tl.store(y + places, product.to(y.dtype.element_ty), inside)
    else:
        tl.store(parts + places, product, inside)


@triton.jit
def _find_expert(
    ends: tl.tensor,
    experts: tl.tensor,
    tile: tl.tensor,
    EXPERT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> tl.tensor:
    """A tile's expert, its first row, and the expert's end. All are 0 for a tile that is spare."""
    numbers = tl.arange(0, EXPERT_TILE)
    end_rows = tl.load(ends + numbers, numbers < experts, 0)
    first_rows = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < experts), 0)
    tiles = (end_rows - first_rows + ROW_TILE - 1) // ROW_TILE
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(found, numbers, 0), 0),
        tl.sum(tl.where(found, first_rows + within * ROW_TILE, 0), 0),
        tl.sum(tl.where(found, end_rows, 0), 0),
    )


@triton.jit
def _weights(
    codes: tl.tensor,
    own: tl.tensor,
    levels: tl.tensor,
    own_levels: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    lines: tl.tensor,
    in_lines: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """A tile of the stored matrix: the rows `lines`, from column `first`. It is 0 past an edge."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    places, inside = lines * width + columns, in_lines & (columns < width)
    if own is None:
        weights = tl.load(codes + places, inside, 0.0)
    elif levels is None:
        steps = tl.load(own + lines, in_lines, 0.0) * (1 / 127)
        weights = tl.load(codes + places, inside, 0).to(tl.float32) * steps
    elif WHOLE_BLOCKS:  # rows start at a block, so each byte and each scale is loaded once
        LINES: tl.constexpr = lines.shape[0]
        blocks_in_a_line = width // _BLOCK
        bytes_in_a_line = blocks_in_a_line * (_BLOCK // 2)
        pairs = first // _BLOCK * (_BLOCK // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        both = tl.load(
            codes + lines * bytes_in_a_line + pairs, in_lines & (pairs < bytes_in_a_line), 0
        ).to(tl.int32)
        values = _look_up(levels, tl.interleave(both >> 4, both & 15))
        blocks = first // _BLOCK + tl.arange(0, COLUMNS // _BLOCK)[None, :]
        in_blocks = in_lines & (blocks < blocks_in_a_line)
        blocks = lines * blocks_in_a_line + blocks
        sizes = _block_scales(own, own_levels, outer, offset, blocks, in_blocks)
        by_block = tl.reshape(values, [LINES, COLUMNS // _BLOCK, _BLOCK]) * sizes[:, :, None]
        weights = tl.reshape(by_block, [LINES, COLUMNS])
    else:
        both = tl.load(codes + places // 2, inside, 0).to(tl.int32)
        values = _look_up(levels, tl.where(places % 2 == 0, both >> 4, both & 15))
        weights = values * _block_scales(own, own_levels, outer, offset, places // _BLOCK, inside)
    return weights


@triton.jit
def _look_up(levels: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """A flat gather compiles to one read of shared memory for each code.

    `tl.load(levels + codes)` would be pipelined, through buffers that are too large for sm89.
    """
    flat = tl.reshape(codes, [codes.shape[0] * codes.shape[1]])
    return tl.reshape(tl.gather(tl.load(levels + tl.arange(0, 16)), flat, 0), codes.shape)


@triton.jit
def _block_scales(
    own: tl.tensor,
    own_levels: tl.tensor,
    outer: tl.tensor,
    offset: tl.tensor,
    blocks: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    scales = tl.load(own + blocks, inside, 0)
    if own_levels is not None:
        scales = tl.load(own_levels + scales.to(tl.int32))
        scales = scales * tl.load(outer + blocks // _OUTER_BLOCK, inside, 0.0) + tl.load(offset)
        scales = tl.where(inside, scales, 0.0)
    return scales


@triton.jit(do_not_specialize=["size", "splits"])
def _add_splits(
    parts: tl.tensor, y: tl.tensor, size: tl.tensor, splits: tl.tensor, TILE: tl.constexpr
) -> None:
    """In a fixed order, unlike atomic additions, so that a result repeats exactly."""
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + places, places < size, 0.0)
    tl.store(y + places, total.to(y.dtype.element_ty), places < size)
