"""Attention as the only part of a model that knows of rows.

Every other layer works token by token, so it can run on one flat row that has no padding, and each
prompt once. transformers hands attention to a function of ours, which lays the rows out again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ray_rlhf.models.batching import pad

IMPLEMENTATION = "ray_rlhf_sdpa"
# Queries, keys and values, each [rows, heads, positions, width], and the scale of the scores
# -> [rows, positions, heads, width]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None], Tensor]


def _attention(
    module: nn.Module, *tensors: Any, attend: Attend | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attend is None:
        return sdpa_attention_forward(module, *tensors, **options)
    query, key, value = tensors[:3]
    return attend(module, query, key, value, options.get("scaling")), None


hf.AttentionInterface.register(IMPLEMENTATION, _attention)
hf.AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def attended_by(attend: Attend, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """A model's inputs. Given a mask of four dimensions, it builds none of its own."""
    unused = ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
    return dict(input_ids=ids, position_ids=positions, attention_mask=unused, attend=attend)


class Flat:
    """Rows end to end. A row's stem is its first tokens, and equal stems are there once."""

    def __init__(
        self, rows: Sequence[list[int]], stems: Sequence[int], device: torch.device
    ) -> None:
        longest, ids, places = max(map(len, rows)), [], []
        own: list[int] = []
        known: dict[tuple[int, ...], int] = {}  # where each stem starts
        self.shared: list[int] = []  # for each row, how many of its tokens an earlier one has
        for number, (row, stem) in enumerate(zip(rows, stems, strict=True)):
            at = len(own)
            start = known.setdefault(tuple(row[:stem]), at)
            shared = 0 if start == at else stem
            places.append([*range(start, start + shared), *range(at, at + len(row) - shared)])
            ids += row[shared:]
            own += range(number * longest + shared, number * longest + len(row))
            self.shared.append(shared)
        self.ids = torch.tensor([ids], device=device)
        self.own = torch.tensor(own, device=device)  # each flat token's place among the padded
        # [rows, longest]: each padded token's place among the flat, and whether it is real
        self.places, self.mask = (tensor.to(device) for tensor in pad(places))

    def inputs(self, attend: Attend | None = None) -> dict[str, Any]:
        return attended_by(attend or self.attend, self.ids, self.own[None] % self.places.shape[1])

    def spread(self, flat: Tensor) -> Tensor:
        """[1, heads, tokens, width] -> [rows, heads, longest, width], padded on the right."""
        tokens = flat[0].transpose(0, 1).index_select(0, self.places.flatten())
        return tokens.unflatten(0, self.places.shape).transpose(1, 2)

    def attend(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        rows = nn.functional.scaled_dot_product_attention(
            self.spread(query),
            self.spread(key),
            self.spread(value),
            is_causal=True,
            scale=scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
        return rows.transpose(1, 2).flatten(0, 1).index_select(0, self.own)[None]
