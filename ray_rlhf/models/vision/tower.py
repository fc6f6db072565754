"""Encoding an image by the model's own code, which runs as far as its decoder.

A second copy of the model does that, with weights only outside the decoder. So the tower takes
memory only in a process that meets an image, and its passes touch nothing that ZeRO shards.
"""

import inspect
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image
from ray_rlhf.core.internals.torch import tree_leaves
from ray_rlhf.core.records import DecoderForm, EncodedImage
from ray_rlhf.models.loading.lazy import read, replace_tensors
from ray_rlhf.models.loading.pretrained import load_frozen
from ray_rlhf.models.loading.streaming import enough_room
from ray_rlhf.models.matmul import use_fast_matmuls
from ray_rlhf.models.quantization.weights import placeholder
from ray_rlhf.models.vision.layout import (
    BatchImages,
    ImageLayout,
    Stretch,
    showing,
)
from ray_rlhf.text.processor import load_processor

_PROBE_SIZE = (256, 64)  # a wide image has few tiles
_TOLERANCES = {4: 1e-3, 2: 0.1}  # of a tensor's norm, by the bytes of the model's dtype


class _AtDecoder(Exception):
    """Ends a pass. Its argument is what the decoder was given."""


class Tower:
    """The constructor refuses a model whose images cannot be encoded apart from their prompts."""

    @torch.no_grad()
    def __init__(self, settings: ModelSettings, decoder: str, embeddings: Tensor) -> None:
        """`decoder` is that module's name. The model's own `embeddings` are shared."""
        self.name, self.processor, self.like = settings.name, load_processor(settings), embeddings
        model = self.model = load_frozen(settings, "language model", lazy=True)[0]
        self.decoder = model.get_submodule(decoder)
        unused = {*self.decoder.parameters(), *model.get_output_embeddings().parameters()}
        with enough_room(model):
            replace_tensors(
                model,
                lambda own: placeholder(own) if own in unused else read(own).to(hardware.device()),
            )
        for module in set(model.modules()) - {
            *self.decoder.modules(),
            model.get_output_embeddings(),
        }:
            use_fast_matmuls(module)
        model.get_input_embeddings().weight = nn.Parameter(embeddings, requires_grad=False)
        self.decoder_arguments = inspect.signature(self.decoder.forward).parameters.keys()
        self._probe()

    @torch.no_grad()
    def encode(self, image: Image) -> EncodedImage:
        inputs = self._inputs("a {} b", [image])
        given = self._given_to_decoder(inputs)
        marked = inputs["input_ids"] == self.model.config.image_token_id
        if not marked.any() or given.get("inputs_embeds") is None:
            raise self._refusal("it does not put an image's features in place of tokens")
        places = marked[0].nonzero()[:, 0]
        extras = {
            name: [tensor.cpu() for tensor in value]
            for name, value in given.items()
            if isinstance(value, list | tuple) and value
            if all(isinstance(one, Tensor) and len(one) == len(places) for one in value)
        }
        offsets, positions = None, given.get("position_ids")
        if positions is not None and positions.dim() == 3:
            indices = torch.cat([places, places[-1:] + 1])
            offsets = (positions[:, 0, indices] - indices).cpu()
        form = DecoderForm(
            self.model.config.image_token_id,
            _names_of(marked, given),
            _names_of(marked, inputs),
            frozenset(own for own, mask in _masks(given).items() if mask.triu(1).any()),
        )
        return EncodedImage(
            image.key, given["inputs_embeds"][0, places].cpu(), extras, offsets, form
        )

    def _inputs(self, text: str, images: list[Image]) -> dict[str, Tensor]:
        found = self.processor.inputs(text.replace("{}", self.processor.marker), images)
        return {
            name: one.to(self.like if one.is_floating_point() else self.like.device)
            for name, one in found.items()
            if isinstance(one, Tensor)
        }

    def _given_to_decoder(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        def stop(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            raise _AtDecoder(kwargs)

        try:
            with self.decoder.register_forward_pre_hook(stop, with_kwargs=True):
                self.model(**inputs, use_cache=False)
        except _AtDecoder as reached:
            given = reached.args[0].items()
            return {name: value for name, value in given if name in self.decoder_arguments}
        raise self._refusal("it does not call its decoder")

    def _probe(self) -> None:
        """With two images, the decoder must get from us what it gets from the whole model."""
        image = Image.from_pil(PIL.Image.linear_gradient("L").resize(_PROBE_SIZE))
        inputs = self._inputs("a b {} c {} d e", [image] * 2)
        plain, ids = self._given_to_decoder(inputs), inputs["input_ids"]
        try:
            layout = ImageLayout(ids[0].tolist(), [self.encode(image)] * 2, ids.shape[1])
        except InputError:
            raise self._refusal("an image's tokens depend on the rest of the prompt") from None
        images = BatchImages([Stretch(layout, 0, ids.shape[1], 0)], ids.shape, ids.device)
        with showing(images, self.decoder):
            ours = self._given_to_decoder({"input_ids": ids})
        for name in sorted({*plain, *ours} - {"attention_mask"}):
            if not self._agree(ours.get(name), plain.get(name)):
                raise self._refusal(f"its decoder's {name} depends on more than each image")
        if np.ptp(layout.positions(ids.shape[1] - 1, ids.shape[1])):
            raise self._refusal("its text has different positions on different axes")
        blocks = torch.zeros(ids.shape[1], ids.shape[1], dtype=torch.bool)
        for start, end in layout.blocks:
            blocks[start:end, start:end] = True
        for windowed, mask in _masks(plain).items():
            if not torch.equal(mask.triu(1), blocks.triu(1) & (windowed in layout.form.sees_ahead)):
                raise self._refusal("tokens outside an image attend to later ones")

    def _agree(self, ours: Any, plain: Any) -> bool:
        found, right = (
            [one.float().nan_to_num() for one in tree_leaves(tree) if isinstance(one, Tensor)]
            for tree in (ours, plain)
        )
        exact = isinstance(plain, Tensor) and not plain.is_floating_point()
        tolerance = 0 if exact else _TOLERANCES[self.like.itemsize]
        return [one.shape for one in found] == [one.shape for one in right] and all(
            (own - other).norm() <= tolerance * other.norm()
            for own, other in zip(found, right, strict=True)
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self.name} can be trained only on text, as {reason}")


def _names_of(marked: Tensor, arguments: dict[str, Any]) -> tuple[str, ...]:
    """The arguments that mark these tokens."""
    return tuple(
        name
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.shape == marked.shape and (value == marked).all()
    )


def _masks(given: dict[str, Any]) -> dict[bool, Tensor]:
    """[tokens, tokens]: what each token sees, in the layers with a sliding window and without."""
    masks = given.get("attention_mask")
    if not isinstance(masks, dict):
        masks = {"full_attention": masks, "sliding_attention": masks}
    return {
        kind == "sliding_attention": (mask == 0 if mask.is_floating_point() else mask)[0, 0].cpu()
        for kind, mask in masks.items()
        if isinstance(mask, Tensor) and mask.dim() == 4
    }
