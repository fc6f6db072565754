"""Decoding in fixed, padded chunks with the model's own cache, if our KV cache cannot serve it."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.likeliest import LikeliestTokens
from ray_rlhf.rollout.padded_batch import Caching, PaddedBatch, caching_of
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.token_sampling import TokenSampler


class PaddedDecoder:
    """Finished rows are not replaced. Equal prompts prefill once."""

    def __init__(self, policy: Policy, stop_criteria: StopCriteria) -> None:
        self.policy, self.backbone, self.stop_criteria = policy, policy.backbone, stop_criteria

    def decode(self, rows: list[Row], slots: int) -> Iterator[tuple[list[Row], int]]:
        """Yield each chunk of rows when it has finished, and the steps taken."""
        record = self.backbone.replays and any(row.keeps_trunk for row in rows)
        for row in rows:
            row.padded = True
        for chunk in chunks(rows, slots, caching_of(self.backbone)):
            with self.backbone.recording(record) as recorded:
                steps = sum(1 for _ in self.steps(chunk, recorded))
            yield chunk, steps

    def steps(self, rows: list[Row], recorded: list[Tensor]) -> Iterator[None]:
        """Yield after each token of one of `chunks`. A row may be ended in between."""
        state, context = self._prefill(rows, recorded), self.policy.context or math.inf
        while True:
            draws, device = [row.uniforms[len(row.ids)] for row in rows], state.hidden.device
            uniforms = torch.tensor(draws, dtype=torch.float64, device=device)
            logits = self.policy.guided(self.backbone.logits(state.hidden), state.hidden)
            draw = TokenSampler([row.sampling for row in rows], device)
            drawn, likeliest = draw(logits, uniforms), LikeliestTokens(rows, device)
            likeliest.note(logits, drawn.tokens)
            likeliest.store()
            columns = (column.tolist() for column in drawn)
            for row, token, logprob, kept in zip(rows, *columns, strict=True):
                self.stop_criteria.append(row, token, logprob, kept)
            unfinished = [index for index, row in enumerate(rows) if row.room]
            yield
            if not (going := [index for index in unfinished if rows[index].room]):
                return
            if state.width >= context:  # with padding for a longer prompt, which has finished
                rows = [rows[index] for index in going]
                for row in rows:
                    row.keeps_trunk = False
                state = self._prefill(rows, recorded)
                continue
            if len(going) < len(rows):
                rows = [rows[index] for index in going]
                state.select(going)
            state.advance([row.ids[-1] for row in rows])
            trunks = state.by_row(recorded.pop()) if recorded else []
            for row, trunk in zip(rows, trunks, strict=False):
                if row.keeps_trunk:
                    row.response_trunk.append(trunk[-1:].clone())

    def _prefill(self, rows: list[Row], recorded: list[Tensor]) -> PaddedBatch:
        seq2seq = self.backbone.seq2seq
        keys = [
            (tuple(row.prompt if seq2seq else row.prompt + row.ids), row.images) for row in rows
        ]
        for row in rows:
            row.lay_out(self.policy.features)
        layouts = {key: row.layout for key, row in zip(keys, rows, strict=True)}
        numbers = {key: number for number, key in enumerate(layouts)}
        sources, prompts = [numbers[key] for key in keys], [list(ids) for ids, _ in layouts]
        caching = caching_of(self.backbone)
        state = PaddedBatch(self.backbone, prompts, caching, list(layouts.values()))
        trunks = state.by_row(recorded.pop()) if recorded else []
        state.select(sources)
        if seq2seq:  # the tokens so far go to the decoder, and the rows must have equally many
            for tokens in zip(*(row.ids for row in rows), strict=True):
                state.advance(list(tokens))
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


def chunks(rows: list[Row], slots: int, caching: Caching) -> Iterator[list[Row]]:
    """The rows that can be sampled together."""

    def length(row: Row) -> int:
        return len(row.prompt) + len(row.ids) if caching is Caching.EQUAL_LENGTHS else 0

    size = 1 if caching is Caching.SINGLE_ROWS else slots
    for _, members in groupby(sorted(rows, key=length), length):
        group = list(members)
        yield from (group[at : at + size] for at in range(0, len(group), size))
