"""The KV cache's memory. It is allocated once and never moves, so CUDA graphs outlive any batch."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.kernels.paged_attention import PAGE
from ray_rlhf.models.attention.registry import Layer

PAGE_TOKENS = PAGE
_COPIED_AT_ONCE = 16  # pages


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


def slots_of(table: Sequence[int], tokens: int) -> np.ndarray:
    """Where a sequence's first tokens are, counted over all pages. `table` lists its pages."""
    return (np.array(table)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[:tokens]


def token_bytes(layers: Sequence[Layer], like: Tensor) -> int:
    return like.itemsize * sum(own.kv_heads * (own.key_width + own.value_width) for own in layers)


class KVCache:
    """`keys` and `values` have a tensor of [KV heads, pages, tokens, width] for each layer.

    It is not filled, so on a CPU a page takes no memory until it is used.
    """

    def __init__(self, layers: Sequence[Layer], pages: int, like: Tensor) -> None:
        self.pages, self.like = pages, like
        parts = [(own.kv_heads, own.key_width) for own in layers]
        parts += [(own.kv_heads, own.value_width) for own in layers]
        # The heads of one width lie in one tensor, so a page is copied in one operation.
        heads, places = Counter[int](), []
        for count, width in parts:
            places.append((width, slice(heads[width], heads[width] + count)))
            heads[width] += count
        self._stores = {
            width: like.new_empty(count, pages, PAGE_TOKENS, width)
            for width, count in heads.items()
        }
        views = [self._stores[width][own] for width, own in places]
        self.keys, self.values = views[: len(layers)], views[len(layers) :]
        self.erase([0])

    def by_slot(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, each [KV heads, all pages' tokens, width]."""
        return self.keys[layer.number].flatten(1, 2), self.values[layer.number].flatten(1, 2)

    def write(self, layer: Layer, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """`key` and `value` are [1, KV heads, tokens, width]."""
        for store, new in zip(self.by_slot(layer), (key, value), strict=True):
            store.index_copy_(1, slots, new[0].to(store.dtype))

    def erase(self, pages: Sequence[int]) -> None:
        """Zero pages before their use. A mask would not hide a NaN that was left in one."""
        if pages:
            numbers = torch.tensor(pages, device=self.like.device)
            for store in self._stores.values():
                store.index_fill_(1, numbers, 0)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the first page of each pair into the second."""
        for at in range(0, len(pairs), _COPIED_AT_ONCE):
            some = torch.tensor(pairs[at : at + _COPIED_AT_ONCE], device=self.like.device)
            for store in self._stores.values():
                store.index_copy_(1, some[:, 1], store.index_select(1, some[:, 0]))
