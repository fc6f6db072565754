"""The KV cache: pages that are handed to segments as they fill, and taken back when they end."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models.attention.registry import Layer
from ray_rlhf.models.prefixes import Segment

PAGE_TOKENS = {"cpu": 32, "cuda": 128}
_GROWTH = 1.5


class PageTable(NamedTuple):
    """Which rows attend to each page of one pool."""

    rows: Tensor  # [pages, rows per page]: indices of the decode step's rows
    lengths: Tensor  # [pages, rows per page]: the page's tokens, or 0 for an unused entry
    starts: Tensor  # [pages]: the position of the page's first token


class Pool:
    """Pages to which up to `rows_per_page` rows attend. The pages in use are always the first."""

    def __init__(self, layers: list[Layer], rows_per_page: int, like: Tensor) -> None:
        self.layers, self.rows_per_page, self.like = layers, rows_per_page, like
        self.page_tokens = PAGE_TOKENS["cuda" if like.is_cuda else "cpu"]
        self.capacity = 0
        self.keys: list[Tensor] = []  # for each layer, [pages, KV heads, tokens, width]
        self.values: list[Tensor] = []
        self.pages: dict[Segment, list[int]] = {}
        self.used = 0
        self.most = math.inf  # the most pages needed; it limits growth ahead of need

    def reserve(self, segment: Segment, tokens: int) -> None:
        """Give the segment pages for this many tokens in all. Call `allocate` before using them."""
        pages = self.pages.setdefault(segment, [])
        added = max(math.ceil(tokens / self.page_tokens) - len(pages), 0)
        pages += range(self.used, self.used + added)
        self.used += added

    def allocate(self) -> bool:
        """Grow to hold the pages in use; true if the tensors moved."""
        if self.used > self.capacity:
            self.capacity = int(max(self.used, min(self.capacity * _GROWTH, self.most), 2))
        if not self.capacity or (self.values and len(self.values[-1]) == self.capacity):
            return False
        for layer in self.layers:  # one at a time, so that old and new are never both whole
            for tensors, width in (self.keys, layer.key_width), (self.values, layer.value_width):
                grown = self.like.new_zeros(self.capacity, layer.kv_heads, self.page_tokens, width)
                for old in tensors[layer.number : layer.number + 1]:
                    grown[: len(old)] = old
                tensors[layer.number : layer.number + 1] = [grown]
        return True

    def free(self, segments: Iterable[Segment]) -> None:
        """Free the segments' pages, and move the last pages into the gaps."""
        freed = sorted(page for segment in segments for page in self.pages.pop(segment, ()))
        self.used -= len(freed)
        gaps, moves = (page for page in freed if page < self.used), []
        for pages in self.pages.values() if freed else ():
            for at, page in enumerate(pages):
                if page >= self.used:
                    pages[at] = next(gaps)
                    moves.append((page, pages[at]))
        if moves:
            sources, targets = torch.tensor(moves, device=self.like.device).T
            for tensor in (*self.keys, *self.values):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def slots(self, segment: Segment, offsets: np.ndarray) -> np.ndarray:
        """[2, tokens]: the page of each of these tokens of the segment, and its offset there."""
        pages, within = np.divmod(offsets, self.page_tokens)
        return np.stack([np.take(self.pages[segment], pages), within])

    def table(self, attending: Mapping[Segment, Sequence[int]], pages: int, rows: int) -> PageTable:
        """The table of the first `pages`. A segment without ids is a response that is still
        growing.
        """
        # An unused entry adds zeros to some row. Spread them, or a GPU would serialise the adds.
        table = np.arange(pages * self.rows_per_page).reshape(pages, self.rows_per_page) % rows
        lengths, starts = np.zeros_like(table), np.zeros(pages, dtype=table.dtype)
        for segment, own in self.pages.items():
            found = attending.get(segment, ())
            for number, page in enumerate(own if found else ()):
                before = number * self.page_tokens
                starts[page], table[page, : len(found)] = segment.start + before, found
                lengths[page, : len(found)] = len(segment.ids) - before if segment.ids else 2**30
        arrays = table, lengths.clip(max=self.page_tokens), starts
        return PageTable(*(torch.from_numpy(one).to(self.like.device) for one in arrays))

    def clear(self, release: bool = False) -> None:
        """Free every page; with `release` the memory too, which `allocate` takes again."""
        self.pages, self.used = {}, 0
        if release:
            self.keys, self.values = [], []


class KVCache(NamedTuple):
    """One pool for each kind of segment, since different numbers of rows attend to them."""

    responses: Pool  # one row's own tokens, from its prompt's last
    prompts: Pool  # what the rows of one group share
    prefixes: Pool  # what several groups share, such as a system prompt
