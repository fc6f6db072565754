"""Attention for one new token a row, over the pages of the KV cache.

All the rows that share a page attend to it at once, so a shared prefix is read once. The pages'
results are then merged for each row by log-sum-exp. No shape depends on a row's length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ray_rlhf.models.attention import flash
from ray_rlhf.models.attention.registry import LOWEST_SCORE, Layer, shifted_scores
from ray_rlhf.rollout.kv_cache import PageTable, Pool


class _View(NamedTuple):
    """How one kind of layer sees a pool. Each KV head of each page is an entry of its own."""

    owners: Tensor  # [entries × rows per page]: the row and KV head that each query comes from
    bias: Tensor  # [entries, queries, tokens]
    used: Tensor  # [entries]: the tokens that any row sees


class PagedAttention:
    """For one decode step. `slots` [2, rows] say where in the first pool the new tokens go."""

    def __init__(
        self,
        pools: Sequence[tuple[Pool, PageTable]],
        positions: Tensor,
        slots: Tensor,
        with_flash: Sequence[bool],
    ) -> None:
        self.pools, self.positions, self.with_flash = pools, positions, with_flash
        self.pages, self.offsets = slots[0], slots[1]
        self.views: dict[tuple[int, int, int | None], tuple[list[_View], Tensor]] = {}

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        own, rows, group = self.pools[0][0], len(query), layer.heads // layer.kv_heads
        for cache, new in (own.keys[layer.number], key), (own.values[layer.number], value):
            cache[self.pages, :, self.offsets] = new[:, :, 0].to(cache.dtype)
        kind = layer.heads, layer.kv_heads, layer.window
        if kind not in self.views:
            views = [self._view(layer, *pair) for pair in self.pools]
            self.views[kind] = views, torch.cat([view.owners for view in views])
        views, owners = self.views[kind]

        queries = query.reshape(rows * layer.kv_heads, group, -1).to(own.like.dtype)
        parts = [
            self._attend(layer, pool, view, queries, scale)
            for (pool, _), view in zip(self.pools, views, strict=True)
        ]
        outputs, totals, tops = (torch.cat(some).float() for some in zip(*parts, strict=True))
        highest = tops.new_full((len(queries), group, 1), LOWEST_SCORE)
        highest.scatter_reduce_(0, owners[:, None, None].expand_as(tops), tops, "amax")
        shares = (tops - highest.index_select(0, owners)).exp_()
        total = torch.zeros_like(highest).index_add_(0, owners, totals * shares)
        shares = shares / total.clamp_min_(1e-30).index_select(0, owners)  # padding rows have 0
        merged = outputs.new_zeros(len(queries), group, layer.value_width)
        merged.index_add_(0, owners, outputs * shares)
        return merged.view(rows, 1, layer.heads, -1).to(value.dtype)

    def _attend(
        self, layer: Layer, pool: Pool, view: _View, queries: Tensor, scale: float
    ) -> tuple[Tensor, ...]:
        """For each query of each page: the weighted values, the weights' sum, and their shift."""
        entries, group = len(view.used), queries.shape[1]
        query = queries.index_select(0, view.owners).view(entries, -1, layer.key_width)
        key = pool.keys[layer.number].flatten(0, 1)[:entries]
        value = pool.values[layer.number].flatten(0, 1)[:entries]
        if self.with_flash[layer.number] and entries <= flash.MOST_SEQUENCES:
            output, top = flash.paged(query, key, value, view.used, scale)
            reads = view.bias[..., :1] == 0
            found = output * reads, reads.float(), top.where(reads, LOWEST_SCORE)
        else:
            scores, top = shifted_scores(query, key, view.bias, scale)
            if scores.dtype != torch.float32:  # `top` is rounded, at times by enough to overflow
                rest = scores.amax(2, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)
                scores, top = scores.sub_(rest), top.float() + rest
            weights = scores.exp_()
            found = weights @ value, weights.sum(2, keepdim=True, dtype=torch.float32), top
        return tuple(one.view(len(view.owners), group, -1) for one in found)

    def _view(self, layer: Layer, pool: Pool, table: PageTable) -> _View:
        device, group = self.positions.device, layer.heads // layer.kv_heads
        heads = torch.arange(layer.kv_heads, device=device)
        owners = table.rows[:, None] * layer.kv_heads + heads[:, None]
        # [pages, rows per page]: where each row's new token is, counted from the page's start
        reached = self.positions[table.rows] - table.starts[:, None]
        seen = torch.minimum(reached + 1, table.lengths).clamp(min=0)
        tokens = torch.arange(pool.page_tokens, device=device)
        visible = tokens < seen[..., None]
        if layer.window:
            visible = visible & (tokens > reached[..., None] - layer.window)
        bias = torch.where(visible, 0.0, -torch.inf).to(pool.like.dtype)
        bias = bias[:, None, :, None].expand(-1, layer.kv_heads, -1, group, -1)
        used = seen.amax(1, keepdim=True).expand(-1, layer.kv_heads)
        return _View(owners.flatten(), bias.flatten(2, 3).flatten(0, 1), used.flatten())
