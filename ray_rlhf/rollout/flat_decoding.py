"""Decoding with our own attention: prompts without padding, and a KV cache that never moves."""

import torch
from torch import Tensor, nn

from ray_rlhf.models.attention import Flat, attended_by
from ray_rlhf.models.backbone import Backbone


class FlatDecoding:
    """Like `Decoding`. A row of the cache holds its prompt, padding, and then its response."""

    encoded = None

    def __init__(
        self, backbone: Backbone, prompts: list[list[int]], sources: Tensor, limit: int
    ) -> None:
        self.backbone, self._lengths = backbone, [len(prompt) for prompt in prompts]
        flat = Flat(prompts, [0] * len(prompts), sources.device)
        self._filled = longest = max(self._lengths)
        self._caches: dict[nn.Module, list[Tensor]] = {}  # [rows, heads, positions, width]
        # A CPU attends two to three times as fast in float32.
        dtype = torch.float32 if sources.is_cpu else backbone.model.dtype

        def keep(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
        ) -> Tensor:
            self._caches[module] = []
            for one in key, value:
                shape = len(sources), one.shape[1], longest + limit, one.shape[3]
                cache = one.new_empty(shape, dtype=dtype)
                cache[:, :, :longest] = flat.spread(one)[sources]
                self._caches[module].append(cache)
            return flat.attend(module, query, key, value, scale)

        hidden, _ = backbone.run(**flat.inputs(keep), use_cache=False)
        lengths = flat.mask.sum(1)
        self.hidden = hidden[0, lengths.cumsum(0) - 1][sources]
        self._positions = lengths[sources, None]
        padding = nn.functional.pad(~flat.mask[sources], (0, limit))[:, None, None]
        self._bias = torch.where(padding, -torch.inf, 0.0).to(dtype)

    def by_prompt(self, states: Tensor) -> list[Tensor]:
        return list(states[0].split(self._lengths))

    def select(self, rows: list[int]) -> None:
        """Only the rows that change their place are copied. None may move to a later one."""
        moved = [(new, old) for new, old in enumerate(rows) if new != old]
        for cache in (cache for pair in self._caches.values() for cache in pair):
            for new, old in moved:
                cache[new, :, : self._filled] = cache[old, :, : self._filled]
        self._positions, self._bias = self._positions[rows], self._bias[rows]

    def advance(self, tokens: Tensor) -> None:
        self._filled += 1
        inputs = attended_by(self._attend, tokens[:, None], self._positions)
        self.hidden = self.backbone.run(**inputs, use_cache=False)[0][:, 0]
        self._positions = self._positions + 1

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        rows, heads = key.shape[:2]
        keys, values = (cache[:rows, :, : self._filled] for cache in self._caches[module])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # Queries that share a head of keys go as its positions, so it is read once.
        queries = query.reshape(rows, heads, -1, key.shape[3]).to(keys.dtype)
        bias = self._bias[..., : self._filled]
        found = nn.functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        return found.reshape(rows, 1, -1, value.shape[3]).to(query.dtype)
