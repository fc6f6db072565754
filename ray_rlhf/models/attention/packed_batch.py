"""A packed batch: segments end to end in one row, with no padding and each shared prefix once."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models.attention import flash
from ray_rlhf.models.attention.registry import Attend, Layer, inputs_with_attention, shifted_scores
from ray_rlhf.models.prefixes import Segment

# Queries in a tile: short segments are joined up to the first, and long ones cut at the second.
_JOINED, _LONGEST_TILE = 128, 256


class Tile(NamedTuple):
    queries: slice
    keys: Tensor  # the indices of all that any of these queries sees
    bias: Tensor  # [queries for one KV head, keys]


class PackedBatch:
    """Segments go in; `inputs` are for the model, and `attend` is its attention function.

    Each segment's parent is an earlier one of `segments`, or one of `cached`. The keys and values
    of `cached` come from a KV cache, and precede the batch's own.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, cached: Sequence[Segment] = ()
    ) -> None:
        self.segments, self.device = segments, device
        every = [*cached, *segments]
        starts = accumulate((len(segment.ids) for segment in every), initial=0)
        self._starts = dict(zip(every, starts, strict=False))
        self._cached_tokens = sum(len(segment.ids) for segment in cached)
        self.ids = torch.tensor([[token for one in segments for token in one.ids]], device=device)
        positions = np.concatenate([np.arange(one.start, one.end) for one in segments])
        self.positions = torch.from_numpy(positions)[None].to(device)
        self._tiles: dict[tuple[int, int | None], list[Tile]] = {}

    def inputs(self, attend: Attend | None = None) -> dict[str, Any]:
        return inputs_with_attention(attend or self.attend, self.ids, self.positions)

    def indices(self, last: Segment) -> np.ndarray:
        """Where the tokens of a sequence are among the keys, up to the end of `last`."""
        return np.concatenate([self._starts[one] + np.arange(len(one.ids)) for one in last.path])

    def attend(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        query, key, value = (one[0].to(value.dtype) for one in (query, key, value))
        if flash.serves(flash.packed, layer, query):
            return flash.packed(query, key, value, self._sequences, layer.window, scale)[None]
        kind = layer.heads // layer.kv_heads, layer.window
        if kind not in self._tiles:
            self._tiles[kind] = [self._tile(one, *kind, query.dtype) for one in self._tile_parts()]
        return _TiledAttention.apply(query, key, value, self._tiles[kind], scale)[None]

    @cached_property
    def _sequences(self) -> flash.Sequences:
        keys = [self.indices(segment) for segment in self.segments]
        return flash.Sequences.of([len(one.ids) for one in self.segments], keys, self.device)

    def _tile_parts(self) -> Iterator[list[tuple[int, np.ndarray]]]:
        """A part is some queries of one segment: their number, and the keys up to the last."""
        parts: list[tuple[int, np.ndarray]] = []
        for segment in self.segments:
            keys = self.indices(segment)
            for start in range(segment.start, segment.end, _LONGEST_TILE):
                size = min(_LONGEST_TILE, segment.end - start)
                if parts and size + sum(count for count, _ in parts) > _JOINED:
                    yield parts
                    parts = []
                parts.append((size, keys[: start + size]))
        yield parts

    def _tile(
        self, parts: list[tuple[int, np.ndarray]], group: int, window: int | None, dtype: Any
    ) -> Tile:
        """`group` is the number of query heads that share a KV head."""
        reach = window or len(max((keys for _, keys in parts), key=len))
        parts = [(size, keys[-(size + reach - 1) :]) for size, keys in parts]
        union = np.unique(np.concatenate([keys for _, keys in parts]))
        rows = []
        for size, keys in parts:
            behind = np.arange(len(keys) - size, len(keys))[:, None] - np.arange(len(keys))
            rows.append(np.zeros((size, len(union)), dtype=bool))
            rows[-1][:, np.searchsorted(union, keys)] = (behind >= 0) & (behind < reach)
        visible = torch.from_numpy(np.concatenate(rows)).to(self.device)
        bias = torch.where(visible, 0.0, -torch.inf).to(dtype).repeat_interleave(group, 0)
        end = int(parts[-1][1][-1]) + 1 - self._cached_tokens
        return Tile(slice(end - len(visible), end), torch.from_numpy(union).to(self.device), bias)


class _TiledAttention(torch.autograd.Function):
    """[heads, tokens, width] -> [tokens, heads, width], by matrix products over one tile at a time.

    The backward pass computes the probabilities again, so memory is linear in the tokens. On a CPU
    in bfloat16 this is about three times as fast as torch's own attention.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float
    ) -> Tensor:
        ctx.tiles, ctx.scale, ctx.tops = tiles, scale, []
        query, key, value = _by_kv_head(query, len(key)), key.contiguous(), value.contiguous()
        ctx.save_for_backward(query, key, value)
        outputs = []
        for queries, keys, bias in tiles:
            some = query[:, queries].flatten(1, 2)
            scores, top = shifted_scores(some, key.index_select(1, keys), bias, scale)
            ctx.tops.append(top)
            outputs.append(scores.softmax(2) @ value.index_select(1, keys))
        return _by_token(outputs, query.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        upstream = _by_kv_head(upstream.transpose(0, 1), len(key))
        # A shared prefix adds up the gradients of many tiles, so the sums are float32.
        key_grad, value_grad = (
            one.new_zeros(one.transpose(0, 1).shape, dtype=torch.float32) for one in (key, value)
        )
        query_grads = []
        for (queries, keys, bias), top in zip(ctx.tiles, ctx.tops, strict=True):
            some, given = query[:, queries].flatten(1, 2), upstream[:, queries].flatten(1, 2)
            seen = key.index_select(1, keys)
            scores = shifted_scores(some, seen, bias, ctx.scale, top)[0].requires_grad_()
            with torch.enable_grad():
                weights = scores.softmax(2)
            (score_grad,) = torch.autograd.grad(
                weights, scores, given @ value.index_select(1, keys).mT
            )
            query_grads.append(score_grad @ seen)
            key_grad.index_add_(0, keys, (some.mT @ score_grad).permute(2, 0, 1).float())
            value_grad.index_add_(0, keys, (given.mT @ weights).permute(2, 0, 1).float())
        grads = _by_token(query_grads, query.shape[1]) * ctx.scale, key_grad * ctx.scale, value_grad
        return *(one.to(query.dtype).transpose(0, 1) for one in grads), None, None


def _by_kv_head(query: Tensor, kv_heads: int) -> Tensor:
    """[heads, tokens, width] -> [KV heads, tokens, heads of each, width]."""
    return query.unflatten(0, (kv_heads, -1)).transpose(1, 2).contiguous()


def _by_token(tiles: list[Tensor], tokens: int) -> Tensor:
    """Each tile's [KV heads, its tokens × heads of each, width] -> [tokens, heads, width]."""
    return torch.cat(tiles, 1).unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
