"""Attention for one new token a row, over the pages of the KV cache. It stores that token too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.kernels import cpu_attention, paged_attention
from ray_rlhf.models.attention.masked import masked_attention
from ray_rlhf.models.attention.registry import Attention, Kernel, Layer
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, KVCache
from ray_rlhf.text.prefixes import Segment, extend, shared_prefixes

_MASKED = -1e30  # finite, since a query may see nothing of a run
_FEWEST_SAVED = 8  # reads of a page; sharing a run that saves fewer is not worth its merge
_PADDING_ALLOWED = 64  # pages of a batch, beyond half of its own


class TableAttention(Attention):
    """One kernel call a layer, which follows each row's block table."""

    def __init__(self, cache: KVCache, table: Tensor, positions: Tensor) -> None:
        self.cache, self.table, self.positions = cache, table, positions

    def kernel(self, layer: Layer, like: Tensor) -> Kernel:
        keys, values = self.cache.keys[layer.number], self.cache.values[layer.number]
        places = keys, values, self.table, self.positions
        launch = (cpu_attention if keys.is_cpu else paged_attention).paged_attention

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            new = (part[0].transpose(0, 1).to(keys.dtype) for part in (query, key, value))
            return launch(*new, *places, layer.window or 0, scale)[None].to(value.dtype)

        return attend


class _PageRun(NamedTuple):
    """Consecutive pages of one or more rows."""

    start: int  # the position of its first token
    pages: tuple[int, ...]
    rows: list[int]


class _Batch(NamedTuple):
    """Runs of about the same size, padded."""

    pages: Tensor | slice  # [runs × pages]
    rows: Tensor | slice  # [runs × rows]
    bias: Tensor  # [1, runs, rows × heads of each KV head, tokens]


class _Plan(NamedTuple):
    batches: list[_Batch]
    places: Tensor  # [rows × most runs of a row]: where its results are among the batches'
    unused: Tensor  # a bias that hides the places that are padding


class SharedRunAttention(Attention):
    """Without a kernel: rows that share a run of pages attend to it together, and read it once.

    Each row's runs are then merged by log-sum-exp.
    """

    def __init__(
        self, cache: KVCache, tables: Sequence[Sequence[int]], positions: np.ndarray
    ) -> None:
        self.cache, self.positions, self.device = cache, positions, cache.like.device
        pairs = zip(tables, (positions // PAGE_TOKENS).tolist(), strict=True)
        used = [tuple(table[: last + 1]) for table, last in pairs]
        slots = np.array([table[-1] for table in used]) * PAGE_TOKENS + positions % PAGE_TOKENS
        self.slots, self.runs = torch.from_numpy(slots).to(self.device), _page_runs(used)
        self._plans: dict[Layer, _Plan] = {}

    def kernel(self, layer: Layer, like: Tensor) -> Kernel:
        kind = layer._replace(number=0)
        if kind not in self._plans:
            self._plans[kind] = self._plan(layer)
        plan = self._plans[kind]

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self.cache.write(layer, self.slots, key, value)
            # [KV heads, rows, heads of each, width]
            query = query[0].unflatten(0, (layer.kv_heads, -1)).transpose(1, 2)
            query = query.to(self.cache.like.dtype).contiguous()
            parts = [self._attend(layer, batch, query, scale) for batch in plan.batches]
            outputs, totals = (
                torch.cat(part, 1).index_select(1, plan.places).unflatten(1, plan.unused.shape[:2])
                for part in zip(*parts, strict=True)
            )
            merged = (outputs * (totals + plan.unused).softmax(2)[..., None]).sum(2)
            return merged.transpose(0, 1).flatten(1, 2)[None].to(value.dtype)

        return attend

    def _attend(
        self, layer: Layer, batch: _Batch, query: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """For each row of each run: the output, and the log-sum-exp of the scores."""
        heads, _, group, _ = query.shape
        _, runs, queries, tokens = batch.bias.shape
        output, total = masked_attention(
            _take(query, batch.rows).view(heads, runs, queries, -1),
            _take(self.cache.keys[layer.number], batch.pages).view(heads, runs, tokens, -1),
            _take(self.cache.values[layer.number], batch.pages).view(heads, runs, tokens, -1),
            batch.bias,
            scale,
        )
        return output.reshape(heads, -1, group, output.shape[3]), total.reshape(heads, -1, group)

    def _plan(self, layer: Layer) -> _Plan:
        batches, places, place = [], [list[int]() for _ in self.positions], 0
        for runs in _of_similar_size(self._within_window(layer.window)):
            batches.append(self._batch(layer, runs))
            most = max(len(run.rows) for run in runs)
            for run in runs:
                for offset, row in enumerate(run.rows):
                    places[row].append(place + offset)
                place += most
        padded = _padded(places)
        used = np.arange(padded.shape[1]) < np.array([len(own) for own in places])[:, None]
        unused = self._bias(used)[..., None]
        return _Plan(batches, torch.from_numpy(padded.ravel()).to(self.device), unused)

    def _batch(self, layer: Layer, runs: list[_PageRun]) -> _Batch:
        pages, rows = _padded([run.pages for run in runs]), _padded([run.rows for run in runs])
        starts = np.array([run.start for run in runs])[:, None, None]
        sizes = np.array([len(run.pages) * PAGE_TOKENS for run in runs])[:, None, None]
        tokens = np.arange(pages.shape[1] * PAGE_TOKENS)
        behind = self.positions[rows][..., None] - starts - tokens
        visible = (behind >= 0) & (behind < (layer.window or np.inf)) & (tokens < sizes)
        bias = self._bias(visible).repeat_interleave(layer.heads // layer.kv_heads, 1)
        return _Batch(self._index(pages.ravel()), self._index(rows.ravel()), bias[None])

    def _index(self, numbers: np.ndarray) -> Tensor | slice:
        """Consecutive numbers become a slice, which copies nothing."""
        if (np.diff(numbers) == 1).all():
            return slice(int(numbers[0]), int(numbers[-1]) + 1)
        return torch.from_numpy(numbers).to(self.device)

    def _within_window(self, window: int | None) -> Iterator[_PageRun]:
        """The runs without the pages that all their rows have left behind."""
        for run in self.runs:
            first = self.positions[run.rows].min() + 1 - window if window else 0
            skipped = max(first - run.start, 0) // PAGE_TOKENS
            if skipped < len(run.pages):
                yield _PageRun(run.start + skipped * PAGE_TOKENS, run.pages[skipped:], run.rows)

    def _bias(self, visible: np.ndarray) -> Tensor:
        bias = np.where(visible, np.float32(0), np.float32(_MASKED))
        return torch.from_numpy(bias).to(self.device)


def _take(tensor: Tensor, index: Tensor | slice) -> Tensor:
    return tensor[:, index] if isinstance(index, slice) else tensor.index_select(1, index)


def _padded(lists: Sequence[Sequence[int]]) -> np.ndarray:
    """Each repeats its own first entry, so that a row never touches another's values."""
    most = max(map(len, lists))
    return np.array([[*own, *[own[0]] * (most - len(own))] for own in lists])


def _page_runs(tables: list[tuple[int, ...]]) -> list[_PageRun]:
    rows: defaultdict[Segment, list[int]] = defaultdict(list)
    prefixes = shared_prefixes(tables, lambda pages, own: pages * (len(own) - 1) >= _FEWEST_SAVED)
    for row, (prefix, table) in enumerate(zip(prefixes, tables, strict=True)):
        last = extend(prefix, table)
        assert last
        for segment in last.path:
            rows[segment].append(row)
    return [
        _PageRun(segment.start * PAGE_TOKENS, segment.ids, own) for segment, own in rows.items()
    ]


def _of_similar_size(runs: Iterator[_PageRun]) -> Iterator[list[_PageRun]]:
    """Batches that padding makes little larger."""
    by_rows: defaultdict[int, list[_PageRun]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: -len(run.pages)):
        by_rows[((len(run.rows) - 1).bit_length() + 2) // 3].append(run)  # 1, up to 8, up to 64
    for alike in by_rows.values():
        batch, pages = list[_PageRun](), 0
        for run in alike:
            padded = (len(batch) + 1) * len(batch[0].pages) if batch else 0
            if padded > 1.5 * (pages + len(run.pages)) + _PADDING_ALLOWED:
                yield batch
                batch, pages = [], 0
            batch.append(run)
            pages += len(run.pages)
        yield batch
