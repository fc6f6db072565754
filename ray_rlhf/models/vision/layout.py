"""Where a sequence's images are among its tokens, and giving them to the decoder in any batch.

A pass runs on token ids alone. At the decoder's door, the placeholders' embeddings are replaced by
the images' features, and the positions by those that the model gives each sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import EncodedImage, Span
from ray_rlhf.models.attention.packed_batch import PackedAttention
from ray_rlhf.models.attention.registry import TokenRun


class ImageLayout:
    """Of one sequence. A placeholder after `prompt_length` that no image is left for is text."""

    def __init__(
        self, ids: Sequence[int], images: Sequence[EncodedImage], prompt_length: int
    ) -> None:
        self.images, self.form = tuple(images), images[0].form
        places = np.flatnonzero(np.array(ids) == self.form.placeholder)
        self._firsts = np.cumsum([0, *(len(image.features) for image in images)])
        wanted = self._firsts[-1]
        if len(places) < wanted or (places[wanted:] < prompt_length).any():
            raise InputError(
                f"a prompt has {len(places)} placeholder tokens, but its {len(images)} images "
                f"take {wanted}"
            )
        self.places = places[:wanted]

    @cached_property
    def blocks(self) -> list[Span]:
        """The runs of placeholders that attend to each other in both directions."""
        runs = np.split(self.places, np.flatnonzero(np.diff(self.places) > 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs if self.form.sees_ahead]

    @cached_property
    def shift(self) -> int:
        """How far the position of a token after the images is from its index."""
        return sum(int(one.offsets[0, -1]) for one in self.images if one.offsets is not None)

    def positions(self, start: int, end: int) -> np.ndarray:
        """[axes, tokens]"""
        indices = np.arange(start, end)
        found = indices[None]
        for image, (first, last) in zip(self.images, pairwise(self._firsts), strict=True):
            if image.offsets is not None and (own := self.places[first:last])[0] < end:
                offsets = image.offsets.numpy()[:, np.searchsorted(own, indices)]
                found = found + offsets * (indices >= own[0])
        return found

    def parts(self, start: int, end: int) -> Iterator[tuple[EncodedImage, slice, np.ndarray]]:
        """For each image among these tokens: which of its features, and where they go."""
        for image, (first, last) in zip(self.images, pairwise(self._firsts), strict=True):
            own = self.places[first:last]
            some = slice(*np.searchsorted(own, [start, end]).tolist())
            if len(own[some]):
                yield image, some, own[some]


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence in a batch."""

    layout: ImageLayout | None
    start: int  # in the sequence
    end: int
    at: int  # among all the batch's tokens


class BatchImages:
    """The images of a batch of [rows, tokens], given all its stretches in their order."""

    def __init__(
        self, stretches: Sequence[Stretch], shape: Sequence[int], device: torch.device
    ) -> None:
        self.stretches, self.shape = stretches, tuple(shape)
        layouts = [own.layout for own in stretches if own.layout]
        self.form, self.arguments = layouts[0].form, dict[str, Any]()
        parts = [
            (image, some, places - start + at)
            for layout, start, end, at in stretches
            for image, some, places in (layout.parts(start, end) if layout else ())
        ]
        self.features = self.mask = None
        if parts:
            places = np.concatenate([places for *_, places in parts])
            self.places = torch.from_numpy(places).to(device)
            self.features = torch.cat([image.features[some] for image, some, _ in parts]).to(device)
            marked = np.isin(np.arange(np.prod(shape)), places).reshape(shape)
            self.mask = torch.from_numpy(marked).to(device)
            self.arguments |= dict.fromkeys(self.form.masks, self.mask)
            for name, first in parts[0][0].extras.items():
                self.arguments[name] = [
                    torch.cat([image.extras[name][n][some] for image, some, _ in parts]).to(device)
                    for n in range(len(first))
                ]
        if (offsets := layouts[0].images[0].offsets) is not None:
            self.arguments["position_ids"] = self._positions(len(offsets)).to(device)

    @classmethod
    def of(
        cls, stretches: Sequence[Stretch], shape: Sequence[int], device: torch.device
    ) -> "BatchImages | None":
        return cls(stretches, shape, device) if any(own.layout for own in stretches) else None

    def padded_inputs(self) -> dict[str, Tensor]:
        """More inputs for a model that builds its own masks."""
        if self.mask is None or not self.form.sees_ahead:
            return {}
        return dict.fromkeys(self.form.types, self.mask.long())

    def attention(self, runs: Sequence[TokenRun]) -> PackedAttention:
        """For a packed row, which has a run for each stretch."""
        cut = []
        for run, (layout, start, end, _) in zip(runs, self.stretches, strict=True):
            blocks = [(a, b) for a, b in (layout.blocks if layout else ()) if start < b <= end]
            inner = {max(edge, start) for block in blocks for edge in block}
            for first, last in pairwise(sorted({start, end, *inner})):
                causal = not any(a <= first < b for a, b in blocks)
                cut.append(TokenRun(last - first, run.keys[:last], causal))
        return PackedAttention(runs, dict.fromkeys(self.form.sees_ahead, cut))

    def give(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.features is not None:
            embedded = kwargs["inputs_embeds"]
            flat = embedded.flatten(0, 1).index_copy(0, self.places, self.features.to(embedded))
            kwargs = kwargs | {"inputs_embeds": flat.view_as(embedded)}
        return args, kwargs | self.arguments

    def _positions(self, axes: int) -> Tensor:
        found = np.zeros((axes, np.prod(self.shape)), dtype=np.int64)
        for layout, start, end, at in self.stretches:
            own = layout.positions(start, end) if layout else np.arange(start, end)
            found[:, at : at + end - start] = own
        return torch.from_numpy(found).view(axes, *self.shape)


@contextmanager
def showing(images: BatchImages | None, decoder: nn.Module) -> Iterator[None]:
    """In the context, a pass has these images."""
    if images is None:
        yield
        return
    with decoder.register_forward_pre_hook(images.give, with_kwargs=True):
        yield
