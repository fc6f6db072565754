"""Building a model's inputs: a packed batch if the model allows it, and else right-padded rows.

Causal attention never looks to the right, so a decoder needs no mask for that padding.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_rlhf.core.records import Tokens, TrunkOutput
from ray_rlhf.models import rope
from ray_rlhf.models.attention.packed_batch import PackedBatch
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import length_mask, pad
from ray_rlhf.models.recurrent.mixers import Recurrence
from ray_rlhf.models.recurrent.packed import SCAN_CHUNK
from ray_rlhf.models.vision.features import prefix_key
from ray_rlhf.models.vision.layout import BatchImages, ImageLayout, Stretch
from ray_rlhf.text.prefixes import Segment, extend, shared_prefixes


class ModelInputs(NamedTuple):
    inputs: dict[str, Any]
    indices: Tensor  # of the positions that predict the scored tokens, among all rows' positions
    lengths: Tensor  # broadcasts to the input ids: the length of each one's sequence
    trunk: Tensor | None  # the trunk's output for these inputs, if every sequence has its own
    recurrence: Recurrence | None = None  # for a hybrid's packed row
    images: BatchImages | None = None


def build_inputs(
    backbone: Backbone,
    sequences: Sequence[Tokens],
    layouts: Sequence[ImageLayout | None],
    padded: bool,
    every_token: bool = False,
) -> ModelInputs:
    """With `every_token`, the indices are of all that a causal model reads."""
    device, inputs, encoded = backbone.model.device, dict[str, Any](), None
    trunks = [
        sequence.trunk
        for sequence in sequences
        if sequence.trunk and sequence.trunk.response is not None
    ]
    if not backbone.replays or len(trunks) < len(sequences):
        trunks = []
    if backbone.seq2seq:
        rows = [[backbone.start_token, *sequence.scored[:-1]] for sequence in sequences]
        scored = [np.arange(len(row)) for row in rows]
        encoded, inputs["attention_mask"] = _encoded(backbone, sequences)
    else:
        rows = [sequence.ids[: sequence.spans[-1][1] - 1] for sequence in sequences]
        scored = [
            np.arange(len(row))
            if every_token
            else np.concatenate([np.arange(*span) - 1 for span in sequence.spans])
            for row, sequence in zip(rows, sequences, strict=True)
        ]
        if not padded and backbone.packs(max(map(len, rows))):
            return _packed(backbone, rows, sequences, layouts, scored, trunks)
    ids = pad(rows)[0].to(device)
    inputs |= backbone.text_inputs(ids, encoded)
    indices = np.concatenate([row * ids.shape[1] + own for row, own in enumerate(scored)])
    lengths = torch.tensor([[len(row)] for row in rows], device=device)
    hidden = [torch.cat(one.between(0, ids.shape[1])) for one in trunks]
    trunk = pad_sequence(hidden, batch_first=True).to(device) if trunks else None
    stretches = [
        Stretch(layout, 0, len(row), number * ids.shape[1])
        for number, (row, layout) in enumerate(zip(rows, layouts, strict=True))
    ]
    if images := BatchImages.of(stretches, ids.shape, device):
        inputs |= images.padded_inputs()
    return ModelInputs(inputs, torch.from_numpy(indices).to(device), lengths, trunk, None, images)


def _packed(
    backbone: Backbone,
    rows: list[list[int]],
    sequences: Sequence[Tokens],
    layouts: Sequence[ImageLayout | None],
    scored: list[np.ndarray],
    trunks: list[TrunkOutput],
) -> ModelInputs:
    device, limit = backbone.model.device, rope.short_limit(backbone.model)
    any_long = max(map(len, rows)) > limit  # longrope gives a prefix other keys in a long row
    keys = [
        prefix_key(row, sequence.images, backbone.placeholder)
        for row, sequence in zip(rows, sequences, strict=True)
    ]
    prompts = [
        key[: one.spans[0][0]]
        if backbone.shares_prefixes and (len(key) > limit) == any_long
        else ()
        for key, one in zip(keys, sequences, strict=True)
    ]
    owners: dict[Segment, int] = {}  # the first row of each segment
    lasts = []

    def worthwhile(tokens: int, members: list[int]) -> bool:
        """A mixer's scan takes at least a chunk's time for each segment."""
        return not backbone.mixers or (tokens > 1 and tokens * len(members) >= SCAN_CHUNK)

    for number, shared in enumerate(shared_prefixes(prompts, worthwhile)):
        last = extend(shared, keys[number])
        assert last
        lasts.append(last)
        for segment in last.path:
            owners.setdefault(segment, number)
    batch = PackedBatch(list(owners), device)
    starts = accumulate((len(one.ids) for one in owners), initial=0)
    stretches = [
        Stretch(layouts[row], one.start, one.end, at)
        for (one, row), at in zip(owners.items(), starts, strict=False)
    ]
    if images := BatchImages.of(stretches, batch.ids.shape, device):
        batch.ids.masked_fill_(batch.ids < 0, images.form.placeholder)
        batch.attend = images.attention(batch.attend.runs)
    indices = np.concatenate(
        [batch.indices(one)[own] for one, own in zip(lasts, scored, strict=True)]
    )
    lengths = np.repeat([len(rows[row]) for row in owners.values()], [len(s.ids) for s in owners])
    trunk = None
    if trunks:
        pieces = [trunks[row].between(one.start, one.end) for one, row in owners.items()]
        trunk = torch.cat([piece for some in pieces for piece in some])[None].to(device)
    indices_on_device, lengths_on_device = (
        torch.from_numpy(array).to(device) for array in (indices, lengths)
    )
    recurrence = batch.recurrence if backbone.mixers else None
    return ModelInputs(
        batch.inputs(), indices_on_device, lengths_on_device[None], trunk, recurrence, images
    )


def _encoded(backbone: Backbone, sequences: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """The encoder's output for the prompts, and its mask."""
    device, prompts = backbone.model.device, [one.ids[: one.spans[0][0]] for one in sequences]
    mask = length_mask([len(prompt) for prompt in prompts]).long().to(device)
    recorded = [s.trunk.encoded for s in sequences if s.trunk and s.trunk.encoded is not None]
    if len(recorded) == len(sequences):
        encoded = pad_sequence(recorded, batch_first=True).to(device)
    else:
        encoded = backbone.encode(pad(prompts)[0].to(device), mask)
    return encoded, mask
