"""Tokenising for a model that has placeholder tokens. Only an image ever becomes those."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import Any

import transformers as hf

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Span
from ray_rlhf.text.processor import Processor, load_processor

_HIDDEN = "\ue001"  # a private-use character; a run of it stands for text that spells the marker


class Placeholders:
    def __init__(
        self,
        tokenizer: hf.PreTrainedTokenizerBase,
        model: ModelSettings | None = None,
        ids: Collection[int] = (),
    ) -> None:
        """`ids` are the model's tokens for an image, a video or a sound."""
        self.tokenizer, self.model = tokenizer, model
        added = tokenizer.added_tokens_decoder if ids else {}
        self.spelled = {one: self._spelling(one, added[one].content) for one in ids if one in added}

    @cached_property
    def processor(self) -> Processor:
        if self.model is None:
            raise InputError("this model takes only text, and no images")
        return load_processor(self.model)

    def as_text(self, ids: list[int]) -> list[int]:
        """For text with no image: any placeholder that it spells becomes ordinary tokens."""
        if not self.spelled or self.spelled.keys().isdisjoint(ids):
            return ids
        return [piece for token in ids for piece in self.spelled.get(token, [token])]

    def escaped(self, value: Any) -> Any:
        """Messages or template arguments, such that only their images will render as markers."""
        if isinstance(value, str):
            return value.replace(marker := self.processor.marker, _HIDDEN * len(marker))
        if isinstance(value, dict):
            return {key: self.escaped(part) for key, part in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def encode(self, text: str, images: Images = ()) -> tuple[list[int], list[Span]]:
        """The ids of a rendering, and each one's characters. An image's have those of its marker.

        With images, the rendering is of `escaped` messages.
        """
        pieces, marker = [text], ""
        if images:
            marker, between = self.processor.marker, self.processor.split(text, images)
            between = [piece.replace(_HIDDEN * len(marker), marker) for piece in between]
            pieces = between[:1]
            for image, after in zip(images, between[1:], strict=True):
                pieces += [self.processor.expansion(image), after]
        found = self.tokenizer(
            "".join(pieces),
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
        )
        ids, offsets = found["input_ids"], found.get("offset_mapping")
        if not offsets:
            raise InputError("a loss mask needs character offsets, which this tokenizer lacks")
        if not images and self.as_text(ids) is ids:
            return ids, offsets
        return self._in_rendering(ids, offsets, pieces, len(marker))

    def _in_rendering(
        self, ids: list[int], offsets: list[Span], pieces: list[str], marker: int
    ) -> tuple[list[int], list[Span]]:
        """The odd `pieces` are images' tokens, and each had `marker` characters when rendered."""
        expanded = [0, *accumulate(map(len, pieces))]
        rendered = [0, *accumulate(marker if n % 2 else len(p) for n, p in enumerate(pieces))]
        tokens, places = list[int](), list[Span]()
        for token, (start, end) in zip(ids, offsets, strict=True):
            first = min(bisect_right(expanded, start), len(pieces)) - 1
            last = max(bisect_left(expanded, end) - 1, first)
            start = rendered[first] + (0 if first % 2 else start - expanded[first])
            end = rendered[last] + (marker if last % 2 else end - expanded[last])
            own = [token] if first % 2 or last > first else self.as_text([token])
            tokens += own
            places += [(start, end)] * len(own)
        return tokens, places

    def _spelling(self, token: int, text: str) -> list[int]:
        encode = self.tokenizer.encode
        ids = encode(text, add_special_tokens=False, split_special_tokens=True)
        if token not in ids:
            return ids
        halves = text[:1], text[1:]  # it is an added token that is not flagged as special
        return [piece for half in halves for piece in encode(half, add_special_tokens=False)]
