"""The Triton kernels of `paged_attention`.

A program attends for one row and one KV head. Where that gives too few programs to fill a GPU,
each row's tokens are split over several, and a second kernel merges their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENOUGH_PROGRAMS = 512  # about four on each multiprocessor of an H100
_MOST_SPLITS, _FEWEST_TOKENS_IN_A_SPLIT = 32, 256
_TILE_BYTES = 2**15  # of keys and values, in one turn of the loop


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    positions: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError("paged attention needs a contiguous cache")
    rows, heads, key_width = query.shape
    kv_heads, pages, page, value_width = values.shape
    longest = min(table.shape[1] * page, window) if window else table.shape[1] * page
    splits = min(_ENOUGH_PROGRAMS // (rows * kv_heads), longest // _FEWEST_TOKENS_IN_A_SPLIT)
    splits = min(max(splits, 1), _MOST_SPLITS)
    key_tile, value_tile = _tile(key_width), _tile(value_width)
    token_tile = _TILE_BYTES // (2 * max(key_tile, value_tile) * keys.element_size())

    output = query.new_empty(rows, heads, value_width)
    split_heads = rows * heads * splits if splits > 1 else 1
    parts = query.new_empty(split_heads, value_width, dtype=torch.float32)
    log_sums = query.new_empty(split_heads, dtype=torch.float32)
    _attend[rows, kv_heads, splits](
        *(query, key, value, keys, values, table, positions, output, parts, log_sums),
        *(*query.stride(), *key.stride(), *value.stride(), *table.stride(), *positions.stride()),
        *(pages, window, scale),
        PAGE=page,
        GROUP=heads // kv_heads,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        GROUP_TILE=_tile(heads // kv_heads),
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        TOKEN_TILE=min(max(token_tile, 16), 64),
        num_stages=3,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _merge[(rows * heads,)](
            parts,
            log_sums,
            output,
            splits,
            value_width,
            value_tile,
            _MOST_SPLITS,
            enable_fp_fusion=True,
        )
    return output


def _tile(size: int) -> int:
    """`tl.dot` takes powers of two from 16."""
    return max(triton.next_power_of_2(size), 16)


# Triton would compile again whenever one of these became 1, or a multiple of 16.
_VARYING = ["query", "key", "value", "table", "positions", "pages", "window"]
_VARYING += [f"{name}_{axis}" for name in _VARYING[:3] for axis in ("row", "head", "column")]
_VARYING += ["table_row", "table_column", "positions_row"]


@triton.jit(do_not_specialize=_VARYING)
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    query_row: tl.tensor,  # this and the next eleven are strides
    query_head: tl.tensor,
    query_column: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    key_column: tl.tensor,
    value_row: tl.tensor,
    value_head: tl.tensor,
    value_column: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    positions_row: tl.tensor,
    pages: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    # A large cache has more than 2**31 values, so offsets are in 64 bits.
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    members = tl.arange(0, GROUP_TILE)
    key_columns, value_columns = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    in_group = members < GROUP
    in_key, in_value = key_columns < KEY_WIDTH, value_columns < VALUE_WIDTH
    heads = kv_head * GROUP + members

    query += row * query_row + heads[:, None] * query_head + key_columns[None, :] * query_column
    queries = tl.load(query, in_group[:, None] & in_key[None, :], 0.0)
    key += row * key_row + kv_head * key_head
    value += row * value_row + kv_head * value_head
    new_key = tl.load(key + key_columns * key_column, in_key, 0.0)
    new_value = tl.load(value + value_columns * value_column, in_value, 0.0)
    position = tl.load(positions + row * positions_row).to(tl.int32)
    table += row * table_row

    # The first split starts from the new token. No program reads that token from the cache, so
    # none has to wait for the store.
    if split == 0:
        own_page = tl.load(table + position // PAGE * table_column)
        slot = (kv_head * pages + own_page) * PAGE + position % PAGE
        tl.store(keys + slot * KEY_WIDTH + key_columns, new_key, in_key)
        tl.store(values + slot * VALUE_WIDTH + value_columns, new_value, in_value)
    own_scores = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    top = tl.where(split == 0, own_scores, float("-inf"))
    total = tl.zeros([GROUP_TILE], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    weighted = total[:, None] * new_value.to(tl.float32)[None, :]

    first = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    share = tl.cdiv(position - first, splits * TOKEN_TILE) * TOKEN_TILE
    start = first + split * share
    end = tl.minimum(start + share, position)
    for tile_start in range(start, end, TOKEN_TILE):
        tokens = tile_start + tl.arange(0, TOKEN_TILE)
        seen = tokens < end
        their_pages = tl.load(table + tokens // PAGE * table_column, seen, 0)
        slots = ((kv_head * pages + their_pages) * PAGE + tokens % PAGE)[:, None]
        old_keys = tl.load(
            keys + slots * KEY_WIDTH + key_columns[None, :], seen[:, None] & in_key[None, :], 0.0
        )
        old_values = tl.load(
            values + slots * VALUE_WIDTH + value_columns[None, :],
            seen[:, None] & in_value[None, :],
            0.0,
        )
        scores = tl.dot(queries, tl.trans(old_keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(old_values.dtype),
            old_values,
            weighted * decay[:, None],
            input_precision="ieee",
        )
        top = new_top

    total = tl.maximum(total, 1.0)  # it is below 1 only in a split that had no tokens
    attended = weighted / total[:, None]
    places = (row * tl.num_programs(1) * GROUP + heads) * splits + split
    offsets = places[:, None] * VALUE_WIDTH + value_columns[None, :]
    inside = in_group[:, None] & in_value[None, :]
    if splits == 1:
        tl.store(output + offsets, attended.to(output.dtype.element_ty), inside)
    else:
        tl.store(parts + offsets, attended, inside)
        tl.store(log_sums + places, top + tl.log(total), in_group)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """Weigh each split's result by its share of the softmax. A program has one head of one row."""
    head = tl.program_id(0).to(tl.int64)
    numbers, columns = tl.arange(0, SPLIT_TILE), tl.arange(0, WIDTH_TILE)
    places, exists, in_width = head * splits + numbers, numbers < splits, columns < WIDTH
    sums = tl.load(log_sums + places, exists, float("-inf"))
    shares = tl.exp(sums - tl.max(sums, 0))
    offsets = places[:, None] * WIDTH + columns[None, :]
    results = tl.load(parts + offsets, exists[:, None] & in_width[None, :], 0.0)
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * WIDTH + columns, merged.to(output.dtype.element_ty), in_width)
