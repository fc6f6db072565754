"""A model's images: each is encoded once, and is part of the key of any prefix that holds it."""

import threading
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import EncodedImage
from ray_rlhf.models.vision.layout import ImageLayout
from ray_rlhf.models.vision.tower import Tower

CACHE_BYTES = 2**30  # of features, in the host's memory


def prefix_key(ids: Sequence[int], images: Images, placeholder: int | None) -> tuple[int, ...]:
    """The ids, where the first placeholder is a negative number that stands for the images.

    All images have the same placeholders, so anything that shares a prefix must compare these.
    """
    if not images or placeholder not in ids:
        return tuple(ids)
    at, number = ids.index(placeholder), int("".join(image.key for image in images), 16)
    return (*ids[:at], -1 - number % (2**61 - 1), *ids[at + 1 :])


class FeatureCache:
    """The tower is loaded for the first image whose features nobody brought."""

    def __init__(self, settings: ModelSettings, decoder: str, embeddings: Tensor) -> None:
        self._source = settings, decoder, embeddings
        self._features: dict[str, EncodedImage] = {}  # the least recently used first
        self._bytes, self._lock = 0, threading.Lock()

    @cached_property
    def _tower(self) -> Tower:
        return Tower(*self._source)

    def layout(
        self,
        ids: Sequence[int],
        images: Images,
        prompt_length: int,
        known: Sequence[EncodedImage] = (),
    ) -> ImageLayout | None:
        """`known` are features that a sampler has sent."""
        if not images:
            return None
        brought = {one.key: one for one in known}
        with self._lock:
            features = [self._of(image, brought.get(image.key)) for image in images]
        return ImageLayout(ids, features, prompt_length)

    def _of(self, image: Image, brought: EncodedImage | None) -> EncodedImage:
        if not (found := self._features.pop(image.key, None)):
            found = brought or self._tower.encode(image)
            self._bytes += found.nbytes
        while self._bytes > CACHE_BYTES and self._features:
            self._bytes -= self._features.pop(next(iter(self._features))).nbytes
        self._features[image.key] = found
        return found
