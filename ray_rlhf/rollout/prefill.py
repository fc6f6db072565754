"""Prefill: computing the keys and values of prompts or observations, in packed batches."""

from collections.abc import Hashable, Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models.attention.packed_batch import PackedAttention
from ray_rlhf.models.attention.registry import Attention, Kernel, Layer, TokenRun
from ray_rlhf.models.batching import KEYS_PER_TOKEN
from ray_rlhf.models.vision.layout import BatchImages, Stretch
from ray_rlhf.rollout.kv_cache import KVCache, slots_of
from ray_rlhf.rollout.pages import Span


def prefill_batches(spans: list[Span], budget: int) -> Iterator[list[Span]]:
    """Batches of at most `budget` tokens, in order. A span may be cut between two.

    An image whose tokens all see each other stays whole, even beyond the budget.
    """
    batch, tokens, keys = list[Span](), 0, 0
    for span in spans:
        while span.start < span.end:
            if tokens >= budget or (batch and keys + span.end > KEYS_PER_TOKEN * budget):
                yield batch
                batch, tokens, keys = [], 0, 0
            end = min(span.end, span.start + budget - tokens)
            blocks = layout.blocks if (layout := span.sequence.row.layout) else ()
            end = next((last for first, last in blocks if first < end < last), end)
            batch.append(span._replace(end=end))
            tokens, keys, span = tokens + end - span.start, keys + end, span._replace(start=end)
    if batch:
        yield batch


def first_twins(spans: list[Span]) -> dict[int, int]:
    """For each span whose tokens an earlier one has under another adapter, that one's number."""
    firsts, twins = dict[Hashable, int](), dict[int, int]()
    for number, span in enumerate(spans):
        own = span.sequence
        if own.row.trunk_part is not None:
            first = firsts.setdefault(
                (own.prompt_key[: span.end], span.start, own.row.longest), number
            )
            twins |= {number: first} if first < number else {}
    return twins


def prefill_images(spans: list[Span], device: torch.device) -> BatchImages | None:
    *starts, tokens = accumulate((span.end - span.start for span in spans), initial=0)
    stretches = [
        Stretch(span.sequence.row.layout, span.start, span.end, at)
        for span, at in zip(spans, starts, strict=True)
    ]
    return BatchImages.of(stretches, (1, tokens), device)


class PrefillAttention(Attention):
    """Stores the spans' keys and values first, so that a span can follow another of its batch."""

    def __init__(self, cache: KVCache, spans: list[Span], images: BatchImages | None) -> None:
        runs = [TokenRun(span.end - span.start, slots_of(span.table, span.end)) for span in spans]
        slots = np.concatenate([run.keys[-run.queries :] for run in runs])
        self.cache, self.packed = cache, images.attention(runs) if images else PackedAttention(runs)
        self.slots = torch.from_numpy(slots).to(cache.like.device)

    def kernel(self, layer: Layer, like: Tensor) -> Kernel:
        packed = self.packed.kernel(layer, self.cache.like)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self.cache.write(layer, self.slots, key, value)
            keys, values = self.cache.by_slot(layer)
            return packed(query, keys[None], values[None], scale).to(value.dtype)

        return attend
