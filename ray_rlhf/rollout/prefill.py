"""Prefill: computing the keys and values of prompts or observations, in one packed batch."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models.attention.packed_batch import PackedBatch
from ray_rlhf.models.attention.registry import Layer
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.prefixes import Segment
from ray_rlhf.rollout.kv_cache import KVCache, Pool


def prefill(
    backbone: Backbone,
    cache: KVCache,
    segments: list[Segment],
    record: bool,
    within: Mapping[Segment, Segment] = {},
) -> dict[Segment, Tensor]:
    """The segments have their pages already. With `record`, returns the trunk's output for each.

    A segment that is a key of `within` is stored in the pages of its value, a growing response.
    """

    def slots(pool: Pool, some: list[Segment]) -> tuple[Tensor, Tensor]:
        places = (
            pool.slots(owner, one.start - owner.start + np.arange(len(one.ids)))
            for one, owner in ((one, within.get(one, one)) for one in some)
        )
        pages, offsets = torch.from_numpy(np.concatenate(list(places), 1)).to(pool.like.device)
        return pages, offsets

    sizes = [len(segment.ids) for segment in segments]
    starts = dict(zip(segments, accumulate(sizes, initial=0), strict=False))
    earlier = dict.fromkeys(one for new in segments for one in new.path if one not in starts)
    cached, reads, writes = [], [], []
    for pool in cache:
        if old := [segment for segment in earlier if within.get(segment, segment) in pool.pages]:
            cached += old
            reads.append((pool, *slots(pool, old)))
        if new := [segment for segment in segments if within.get(segment, segment) in pool.pages]:
            tokens = np.concatenate([starts[one] + np.arange(len(one.ids)) for one in new])
            writes.append((pool, *slots(pool, new), torch.from_numpy(tokens).to(pool.like.device)))
    batch = PackedBatch(segments, backbone.model.device, cached)

    def with_cache(kind: str, layer: Layer, new: Tensor) -> Tensor:
        """Store the new keys or values, and put the cached ones before them."""
        by_token = new[0].transpose(0, 1).to(cache.prompts.like.dtype)
        for pool, pages, offsets, tokens in writes:
            getattr(pool, kind)[layer.number][pages, :, offsets] = by_token[tokens]
        old = [getattr(pool, kind)[layer.number][pages, :, at] for pool, pages, at in reads]
        return torch.cat([*old, by_token]).transpose(0, 1)[None]

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = with_cache("keys", layer, key), with_cache("values", layer, value)
        return batch.attend(layer, query, key, value, scale)

    with backbone.recording(record) as recorded:
        backbone.run(**batch.inputs(attend), use_cache=False)
    if not record:
        return {}
    pieces = recorded[0][0].cpu().split(sizes)
    return {segment: piece.clone() for segment, piece in zip(segments, pieces, strict=True)}
