"""Sequences as a model's inputs: flat where it allows that, and otherwise padded on the right.

Causal attention never looks to the right, so a decoder needs no mask for that padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_rlhf.models.attention import Flat
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import length_mask, pad
from ray_rlhf.records import Tokens


class Layout(NamedTuple):
    inputs: dict[str, Any]
    places: Tensor  # among all the decoder's positions, those that predict the scored tokens
    trunk: Tensor | None  # its output for these inputs, if every sequence brought its own


def lay_out(backbone: Backbone, sequences: Sequence[Tokens], padded: bool) -> Layout:
    device = backbone.model.device
    trunks = [s.trunk.hidden for s in sequences if s.trunk and s.trunk.hidden is not None]
    replay = backbone.replays and len(trunks) == len(sequences)
    if backbone.seq2seq:
        ids, scored = pad([[backbone.start_token, *one.scored[:-1]] for one in sequences])
        inputs = {"decoder_input_ids": ids.to(device), **_encoded(backbone, sequences)}
    else:
        rows = [one.ids[: one.spans[-1][1] - 1] for one in sequences]
        scored = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.bool)
        for row, one in enumerate(sequences):
            for start, end in one.spans:
                scored[row, start - 1 : end - 1] = True
        if not padded and backbone.flattens(scored.shape[1]):
            flat = Flat(rows, [one.spans[0][0] for one in sequences], device)
            own = [trunk[shared:] for trunk, shared in zip(trunks, flat.shared, strict=False)]
            trunk = torch.cat(own)[None].to(device) if replay else None
            return Layout(flat.inputs(), flat.places[scored.to(device)], trunk)
        inputs = {"input_ids": pad(rows)[0].to(device)}
    trunk = pad_sequence(trunks, batch_first=True).to(device) if replay else None
    return Layout(inputs, scored.flatten().nonzero()[:, 0].to(device), trunk)


def _encoded(backbone: Backbone, sequences: Sequence[Tokens]) -> dict[str, Any]:
    device, prompts = backbone.model.device, [one.ids[: one.spans[0][0]] for one in sequences]
    mask = length_mask([len(prompt) for prompt in prompts]).long().to(device)
    kept = [s.trunk.encoded for s in sequences if s.trunk and s.trunk.encoded is not None]
    if len(kept) == len(sequences):
        encoded = pad_sequence(kept, batch_first=True).to(device)
    else:
        encoded = backbone.encode(pad(prompts)[0].to(device), mask)
    return {"encoder_outputs": (encoded,), "attention_mask": mask}
