"""The checkpoint's own processor, which turns images into pixels and placeholder tokens."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

import PIL.Image
import transformers as hf

from ray_rlhf.config.base import suggest
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.images import Image
from ray_rlhf.core.storage import local_path
from ray_rlhf.store.pretrained import loading
from ray_rlhf.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

_OF_A_CALL = {"return_tensors", "device", "data_format", "input_data_format", "disable_grouping"}


class Processor:
    """`own` is transformers' processor, with the run's tokenizer and with no part for video."""

    def __init__(self, own: hf.ProcessorMixin) -> None:
        self.own, self.tokenizer, self.image_processor = own, own.tokenizer, own.image_processor
        self.marker = _marker(own)  # what a chat template writes for an image
        self._expansions: dict[tuple[int, int], str] = {}  # by the image's size

    def inputs(self, text: str, images: Sequence[Image]) -> dict[str, Tensor]:
        """The processor's whole output for a text with a marker for each image, as a batch of 1."""
        return self._call(text, [image.open() for image in images])

    def ids(self, text: str, images: Sequence[Image]) -> list[int]:
        """The `input_ids` of `inputs`, without reading the images."""
        return self.tokenizer.encode(self.expanded(text, images), add_special_tokens=False)

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """A rendered prompt, with each marker replaced by the text of its image's tokens."""
        first, *rest = self.split(text, images)
        pairs = zip(images, rest, strict=True)
        return first + "".join(self.expansion(image) + after for image, after in pairs)

    def split(self, text: str, images: Sequence[Image]) -> list[str]:
        """The text before, between and after the images."""
        if len(pieces := text.split(self.marker)) != len(images) + 1:
            raise InputError(
                f"the chat template writes {self.marker} {len(pieces) - 1} times for "
                f"{len(images)} images; it should read content parts, so set model.chat_template"
            )
        return pieces

    def expansion(self, image: Image) -> str:
        """The text of an image's tokens. The processor runs only once for each size."""
        if image.size not in self._expansions:
            blank = PIL.Image.new("RGB", image.size)
            text = self.tokenizer.decode(
                self._ids(self.marker, [blank]), clean_up_tokenization_spaces=False
            )
            if not self._expansions:
                self._check_expansion(blank, text)
            self._expansions[image.size] = text
        return self._expansions[image.size]

    def _check_expansion(self, blank: PIL.Image.Image, text: str) -> None:
        """An image's tokens must not depend on where it is, or on the other images."""
        probe = "a\n{0}b {0}\nc"
        ours = self.tokenizer.encode(probe.format(text), add_special_tokens=False)
        if ours != self._ids(probe.format(self.marker), [blank, blank]):
            raise InputError(
                f"{type(self.own).__name__} does more to a prompt than expand its images' "
                "markers, so this model can take only text"
            )

    def _ids(self, text: str, pictures: list[PIL.Image.Image]) -> list[int]:
        found = self._call(text, pictures, do_rescale=False, do_normalize=False)
        return found["input_ids"][0].tolist()

    def _call(self, text: str, pictures: list[PIL.Image.Image], **more: Any) -> dict[str, Tensor]:
        given = {"images": [pictures], **more} if pictures else {}
        try:
            return dict(
                self.own(text=[text], add_special_tokens=False, return_tensors="pt", **given)
            )
        except Exception as error:  # the library checks its options only now, with its own errors
            sizes = ", ".join(dict.fromkeys("{}×{}".format(*one.size) for one in pictures))
            raise InputError(
                f"the model's processor fails on an image of {sizes} pixels (see model.processor): "
                f"{first_line(error)}"
            ) from None


def load_processor(settings: ModelSettings) -> Processor:
    """Raises an `InputError` if the model takes only text."""
    source, revision = local_path(settings.name), settings.revision or "main"
    trusting = {"trust_remote_code": settings.trust_remote_code, "revision": revision}
    with loading("the processor of", settings.name):
        config = hf.AutoConfig.from_pretrained(source, **trusting)
        has_placeholder = isinstance(getattr(config, "image_token_id", None), int)
        if not has_placeholder or config.is_encoder_decoder:
            raise InputError(f"{settings.name} takes only text, and no images")
        if type(config) not in hf.PROCESSOR_MAPPING:
            raise InputError(f"transformers has no processor for the images of {settings.name}")
        images = _pillow_image_processor(config, source, **trusting)
        kind = hf.PROCESSOR_MAPPING[type(config)]
        stored, _ = kind.get_processor_dict(source, revision=revision)
        kind = getattr(hf, stored.get("processor_class", ""), kind)
        parts = {
            "image_processor": _with_options(images, settings.processor),
            "tokenizer": load_tokenizer(settings),
        }
        return Processor(with_only(kind, parts, stored))


def with_only(kind: Any, parts: dict[str, Any], stored: dict[str, Any]) -> hf.ProcessorMixin:
    """A processor of this class whose other parts are None. Those for video need torchvision."""

    def check(self: Any, name: str, part: Any) -> Any:
        return None if part is None else kind.check_argument_for_proper_class(self, name, part)

    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    accepted = inspect.signature(kind.__init__).parameters
    options = {name: value for name, value in stored.items() if name in accepted}
    return lenient(**options | dict.fromkeys(kind.get_attributes()) | parts)


def _pillow_image_processor(config: hf.PretrainedConfig, source: str, **options: Any) -> Any:
    """With Pillow's resizing, so that pixels are the same with and without torchvision.

    Without torchvision, transformers 5.17 hides the classes of any file that mentions it, such as
    `AutoImageProcessor` and SmolVLM's. So they are taken from their own modules.
    """
    package = import_module(type(config).__module__.rpartition(".")[0])
    for found in iter_modules(package.__path__):
        if found.name.startswith("image_processing_pil_"):
            module = import_module(f"{package.__name__}.{found.name}")
            vars(package).update({name: getattr(module, name) for name in module.__all__})
    auto = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
    return auto.from_pretrained(source, backend="pil", **options)


def _with_options(images: Any, options: dict[str, Any]) -> Any:
    """The image processor, built again with `model.processor`."""
    if not options:
        return images
    known = sorted(images.valid_kwargs.__annotations__.keys() - _OF_A_CALL)
    for name in sorted(options.keys() - {*known}):
        raise InputError(f"model.processor: unknown option '{name}'; {suggest(name, known)}")
    try:
        return type(images).from_dict(images.to_dict() | options)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.processor: {first_line(error)}") from None


def _marker(own: hf.ProcessorMixin) -> str:
    """Gemma 3's template writes the token that begins an image, and not the placeholder."""
    if getattr(own, "image_token", None) is None:
        raise InputError(
            f"{type(own).__name__} has no token for an image, so only text can be used"
        )
    written = str(own.image_token) in str(own.tokenizer.chat_template)
    return str(own.image_token if written else getattr(own, "boi_token", own.image_token))
