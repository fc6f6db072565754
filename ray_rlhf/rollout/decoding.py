"""A batch in the middle of decoding, with the model's own KV cache and masks."""

from typing import Any

import torch
from torch import Tensor

from ray_rlhf.errors import InputError
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import pad


class Decoding:
    """Reads the prompts once. `hidden` [rows, width] then predicts each row's next token."""

    hidden: Tensor

    def __init__(self, backbone: Backbone, prompts: list[list[int]], sources: Tensor) -> None:
        """`sources` has each row's prompt, by its number."""
        self.backbone, self._lengths = backbone, [len(prompt) for prompt in prompts]
        # transformers 5.17 calls the argument `past_key_values`; later releases call it `cache`.
        names = [name for name in ("cache", "past_key_values") if name in backbone.accepts]
        if not names:
            raise InputError(f"{type(backbone.model).__name__} has no KV cache to sample with")
        self._cache_name = names[0]
        self._cache: Any = None
        ids, mask = pad(prompts, left=not backbone.seq2seq)
        ids, self._mask = ids.to(backbone.model.device), mask.long().to(backbone.model.device)
        self.encoded: Tensor | None = None
        if backbone.seq2seq:
            self.encoded = backbone.encode(ids, self._mask)
            ids = torch.full_like(ids[:, :1], backbone.start_token)
        self._run(ids)
        self.select(sources.tolist())

    def by_prompt(self, states: Tensor) -> list[Tensor]:
        """What a layer computed as the prompts were read, without padding."""
        return [row[-length:] for row, length in zip(states, self._lengths, strict=True)]

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order."""
        self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        self._mask, self.hidden = self._mask[rows], self.hidden[rows]
        if self.encoded is not None:
            self.encoded = self.encoded[rows]

    def advance(self, tokens: Tensor) -> None:
        if not self.backbone.seq2seq:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._run(tokens[:, None])

    def _run(self, ids: Tensor) -> None:
        inputs: dict[str, Any] = {self._cache_name: self._cache, "attention_mask": self._mask}
        if self.backbone.seq2seq:
            inputs |= {"decoder_input_ids": ids, "encoder_outputs": (self.encoded,)}
        else:
            inputs["input_ids"] = ids
            if "position_ids" in self.backbone.accepts:
                inputs["position_ids"] = (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        hidden, output = self.backbone.run(**inputs, use_cache=True)
        self.hidden, self._cache = hidden[:, -1], getattr(output, self._cache_name)
