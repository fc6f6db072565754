"""Decoding in fixed, padded chunks with the model's own KV cache, if it fails our probe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.errors import InputError
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import pad
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.token_sampling import TokenSampler


@dataclass(frozen=True)
class PaddedDecoder:
    """Like `PagedDecoder`, but finished rows are not replaced. Equal prompts prefill once."""

    backbone: Backbone
    token_sampler: TokenSampler
    stop_criteria: StopCriteria

    def decode(
        self, rows: list[Row], temperature: float, slots: int, budget: int
    ) -> Iterator[tuple[list[Row], int]]:
        """Yield each chunk of rows when it has finished, and the steps taken."""
        record = self.backbone.replays and any(row.keeps_trunk for row in rows)
        for at in range(0, len(rows), slots):
            with self.backbone.recording(record) as recorded:
                steps = self._finish(rows[at : at + slots], temperature, recorded)
            yield rows[at : at + slots], steps

    def _finish(self, rows: list[Row], temperature: float, recorded: list[Tensor]) -> int:
        state, steps = self._prefill(rows, recorded), 0
        while True:
            steps += 1
            draws = [row.uniforms[len(row.ids)] for row in rows]
            uniforms = torch.tensor(draws, dtype=torch.float64, device=state.hidden.device)
            logits = self.token_sampler.guided(self.backbone.logits(state.hidden), state.hidden)
            tokens, logprobs = self.token_sampler(logits, uniforms, temperature)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                self.stop_criteria.append(row, token, logprob)
            if not (going := [index for index, row in enumerate(rows) if row.room]):
                return steps
            if len(going) < len(rows):
                rows, tokens = [rows[index] for index in going], tokens[going]
                state.select(going)
            state.advance(tokens)
            for row, piece in zip(rows, recorded.pop() if recorded else (), strict=False):
                if row.keeps_trunk:
                    row.response_trunk.append(piece)

    def _prefill(self, rows: list[Row], recorded: list[Tensor]) -> "_Batch":
        numbers: dict[tuple[int, ...], int] = {}
        sources = [numbers.setdefault((*row.prompt, *row.ids), len(numbers)) for row in rows]
        state = _Batch(self.backbone, [list(prompt) for prompt in numbers], sources)
        trunks = state.by_prompt(recorded.pop()) if recorded else []
        shared = [trunk[:-1].to("cpu", copy=True) for trunk in trunks]
        encoded: dict[int, Tensor] = {}
        for index, (row, source) in enumerate(zip(rows, sources, strict=True)):
            if row.keeps_trunk and trunks:
                row.prompt_trunk, row.response_trunk = (shared[source],), [trunks[source][-1:]]
            if row.keeps_trunk and state.encoded is not None:
                if source not in encoded:
                    encoded[source] = state.encoded[index, : len(row.prompt)].to("cpu", copy=True)
                row.encoded = encoded[source]
        return state


class _Batch:
    """Prefills the prompts. `hidden` [rows, width] then predicts each row's next token."""

    hidden: Tensor

    def __init__(self, backbone: Backbone, prompts: list[list[int]], sources: list[int]) -> None:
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
        self.select(sources)

    def by_prompt(self, states: Tensor) -> list[Tensor]:
        """Split a layer's prefill output by prompt, without padding."""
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
