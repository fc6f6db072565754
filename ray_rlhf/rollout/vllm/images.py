"""A prompt with images, as vLLM's route for token ids takes it.

That route expands each image's marker itself. So it is sent our ids with the markers put back, and
the client checks that the ids which it then samples after are ours.
"""

import json
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.text.processor import Processor, load_processor

_data_url = lru_cache(16)(Image.data_url)  # a group's rows and an episode's turns repeat them


class ImagePrompt(NamedTuple):
    ids: list[int]  # with one marker for each image
    images: Images

    @property
    def urls(self) -> list[str]:
        return list(map(_data_url, self.images))


class ImagePrompts:
    def __init__(self, model: ModelSettings) -> None:
        self.model, self._parts = model, cache(self._split)

    @cached_property
    def processor(self) -> Processor:
        return load_processor(self.model)

    def __call__(self, ids: list[int], images: Images) -> ImagePrompt:
        """`ids` have the processor's tokens for each image."""
        marker, done = self._encode(self.processor.marker), list[int]()
        for image in images:
            opening, middle, closing = self._parts(self.processor.expansion(image))
            starts = (at for at in range(len(ids)) if ids[at] == middle[0])
            if (
                at := next((n for n in starts if ids[n : n + len(middle)] == middle), None)
            ) is None:
                raise RunError("a prompt lacks the tokens of one of its images")
            done += self._without_end(ids[:at], opening) + marker
            ids = self._without_start(ids[at + len(middle) :], closing)
        return ImagePrompt(done + ids, images)

    def _split(self, expansion: str) -> tuple[str, list[int], str]:
        """Any plain text around an image's tokens may share a token with the prompt's own."""
        ids, added = self._encode(expansion), self.processor.tokenizer.added_tokens_decoder
        own = [
            at for at, token in enumerate(ids) if token in added and added[token].content.strip()
        ]
        start, end = own[0], own[-1] + 1
        return self._decode(ids[:start]), ids[start:end], self._decode(ids[end:])

    def _without_end(self, ids: list[int], text: str) -> list[int]:
        for start in range(len(ids), -1, -1):
            if (end := self._decode(ids[start:])).endswith(text):
                return ids[:start] + self._encode(end.removesuffix(text))
        return ids

    def _without_start(self, ids: list[int], text: str) -> list[int]:
        for end in range(len(ids) + 1):
            if (start := self._decode(ids[:end])).startswith(text):
                return self._encode(start.removeprefix(text)) + ids[end:]
        return ids

    def _encode(self, text: str) -> list[int]:
        return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, ids: list[int]) -> str:
        return str(self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def server_flags(model: ModelSettings) -> list[str]:
    """With them, a server takes images with token ids, and resizes them as we do."""
    # This chooses Pillow. `backend: pil` would reach a video processor too, which refuses it.
    options: dict[str, Any] = {"use_fast": False, **model.processor}
    return ["--enable-scale-out", "--mm-processor-kwargs", json.dumps(options)]
