"""A batch that a model continues token by token, and the probe of what its own cache can do."""

import logging
from collections.abc import Sequence
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import pad
from ray_rlhf.models.vision.layout import BatchImages, ImageLayout, Stretch, showing

logger = logging.getLogger(__name__)


class Caching(IntEnum):
    """Which batches a model's cache serves correctly, from the fastest to the slowest."""

    PADDED = 0
    PADDED_PREFILL = 1  # the same, but only the prefill takes a mask, as the model has no attention
    EQUAL_LENGTHS = 2  # padding would leak into a recurrent state, or shift the positions
    SINGLE_ROWS = 3  # the cache cannot be reordered
    NONE = 4  # each token takes a pass over its whole sequence


_SLOWER = {
    Caching.EQUAL_LENGTHS: "samples together only prompts of equal length, as its cache takes no "
    "padding",
    Caching.SINGLE_ROWS: "samples one prompt at a time, as its cache serves only one row",
    Caching.NONE: "takes a whole pass for each sampled token, as its cache is missing or wrong",
}
_probed: WeakKeyDictionary[Backbone, Caching] = WeakKeyDictionary()


class PaddedBatch:
    """Prefills the prompts. `hidden` [rows, width] then predicts each row's next token."""

    hidden: Tensor

    def __init__(
        self,
        backbone: Backbone,
        prompts: list[list[int]],
        caching: Caching,
        layouts: Sequence[ImageLayout | None] = (),
    ) -> None:
        self._layouts = layouts or [None] * len(prompts)
        self.backbone, self._caching, device = backbone, caching, backbone.model.device
        self._cache: dict[str, Any] = {}  # by the name of the model's argument
        self._mask: Tensor  # of the tokens so far, or of the encoder's
        self.encoded: Tensor | None = None
        if backbone.seq2seq:
            ids, mask = pad(prompts)
            self._mask = mask.long().to(device)
            self.encoded = backbone.encode(ids.to(device), self._mask)
            prompts = [[backbone.start_token]] * len(prompts)
        self._rows = [list(prompt) for prompt in prompts]
        ids, mask = pad(prompts, left=True)
        if not backbone.seq2seq:
            self._mask = mask.long().to(device)
        self._run(ids.to(device))

    @property
    def width(self) -> int:
        """The positions of a causal model's cache, with their padding."""
        return self._mask.shape[1]

    def by_row(self, states: Tensor) -> list[Tensor]:
        """Split a layer's output in the last pass by row, without padding."""
        pairs = zip(states, self._rows, strict=True)
        if self._caching is Caching.NONE:
            return [own[: len(row)] for own, row in pairs]
        return [own[-len(row) :] for own, row in pairs]

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order."""
        if rows == list(range(len(self._rows))):
            return
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        self._rows = [list(self._rows[row]) for row in rows]
        self._layouts = [self._layouts[row] for row in rows]
        self._mask, self.hidden = self._mask[rows], self.hidden[rows]
        if self.encoded is not None:
            self.encoded = self.encoded[rows]

    def advance(self, tokens: list[int]) -> None:
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(token)
        if not self.backbone.seq2seq:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._run(torch.tensor(tokens, device=self._mask.device)[:, None])

    def _stretches(self, width: int) -> list[Stretch]:
        """Of a pass over the rows' last tokens. With a cache, the padding is on the left."""
        found = []
        for number, (row, layout) in enumerate(zip(self._rows, self._layouts, strict=True)):
            padding = 0 if self._caching is Caching.NONE else max(width - len(row), 0)
            found.append(
                Stretch(layout, max(len(row) - width, 0), len(row), number * width + padding)
            )
        return found

    def _run(self, new: Tensor) -> None:
        backbone, cached = self.backbone, self._caching is not Caching.NONE
        ids = new if cached else pad(self._rows)[0].to(new.device)
        inputs = backbone.text_inputs(ids, self.encoded, cached) | self._cache
        if backbone.seq2seq or (self._caching is Caching.PADDED_PREFILL and not self._cache):
            inputs["attention_mask"] = self._mask
        elif self._caching is Caching.PADDED:
            inputs["attention_mask"] = self._mask
            if "position_ids" in backbone.accepts:
                inputs["position_ids"] = (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        if images := BatchImages.of(self._stretches(ids.shape[1]), ids.shape, ids.device):
            inputs |= images.padded_inputs()
        with showing(images, backbone.decoder):
            hidden, output = backbone.run(**inputs, use_cache=cached)
        if cached:  # the cache is whatever output the model also takes as an argument
            names = [name for name in output if name in backbone.accepts and name not in inputs]
            self._cache = {name: output[name] for name in self._cache or names[:1]}
            self.hidden = hidden[:, -1]
        else:
            self.hidden = torch.stack([row[-1] for row in self.by_row(hidden)])


def caching_of(backbone: Backbone) -> Caching:
    """The fastest way of sampling that gives the same states as whole passes do."""
    if backbone not in _probed:
        working = (
            caching for caching in Caching if caching is Caching.NONE or _works(backbone, caching)
        )
        found = _probed[backbone] = next(working)
        if found in _SLOWER:
            backbone.fall_back("padded cache", _SLOWER[found])
    return _probed[backbone]


def _works(backbone: Backbone, caching: Caching) -> bool:
    rows, lengths, order = backbone.probe_text.tolist()[:2], [5, 5], [1, 0, 1]
    if caching < Caching.EQUAL_LENGTHS:
        lengths[1] = 2
    if caching is Caching.SINGLE_ROWS:
        rows, lengths, order = rows[:1], lengths[:1], [0]

    def states(way: Caching) -> list[Tensor]:
        return _continued(backbone, way, rows, lengths, order)

    def again() -> list[Tensor]:
        with backbone.rounding_otherwise():
            return states(Caching.NONE)

    try:
        found = states(caching)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a model's own code fails in many ways
        logger.info("sampling fails with %s", caching.name, exc_info=True)
        return False
    if fault := backbone.comparer.fault(found, states(Caching.NONE), again):
        logger.info("sampling with %s differs %s", caching.name, fault)
    return not fault


def _continued(
    backbone: Backbone,
    caching: Caching,
    rows: list[list[int]],
    lengths: list[int],
    order: list[int],
) -> list[Tensor]:
    """Prefill the start of each row, reorder the rows, and go on for three tokens.

    Returns each block's output and then the head's input, as [rows, steps, width].
    """
    steps = []
    with backbone.block_outputs() as outputs:
        batch = PaddedBatch(backbone, [r[:n] for r, n in zip(rows, lengths, strict=True)], caching)
        batch.select(order)
        for step in range(3):
            batch.advance([rows[row][lengths[row] + step] for row in order])
            lasts = [[row[-1] for row in batch.by_row(output)] for output in outputs.values()]
            steps.append([*map(torch.stack, lasts), batch.hidden])
    return [torch.stack(states, 1) for states in zip(*steps, strict=True)]
