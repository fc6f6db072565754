"""The engine's work on the device: prefills, and decode steps with their tokens' draws."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.kernels import cpu_attention, paged_attention
from ray_rlhf.models import rope
from ray_rlhf.models.attention.registry import Attention, inputs_with_attention
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.recurrent.mixers import Recurrence, mixing
from ray_rlhf.models.recurrent.packed import PackedRecurrence, StateRun, token_by_token
from ray_rlhf.models.recurrent.step import StepRecurrence
from ray_rlhf.models.vision.layout import showing
from ray_rlhf.rollout.cuda_graphs import DecodeGraphs, StepInputs, StepOutputs
from ray_rlhf.rollout.kv_cache import KVCache
from ray_rlhf.rollout.likeliest import LikeliestTokens
from ray_rlhf.rollout.paged_attention import SharedRunAttention, TableAttention
from ray_rlhf.rollout.pages import Sequence, Span
from ray_rlhf.rollout.prefill import PrefillAttention, prefill_batches, prefill_images
from ray_rlhf.rollout.stacked_lora import StackedLora
from ray_rlhf.rollout.states import StateCache
from ray_rlhf.rollout.token_sampling import TokenSampler

_MOST_FOR_CPU_KERNEL = 2**24  # multiplications for a layer's scores


class Decoded(NamedTuple):
    """Each is [rows, steps], on the host."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    kept: list[list[int]]
    trunk: Tensor  # with a last axis, which is empty if the trunk's output was not asked for


class StepRunner:
    """Runs the model over the KV cache, by the fastest path that `setting` allows."""

    def __init__(
        self,
        policy: Policy,
        adapters: StackedLora,
        cache: KVCache,
        states: StateCache,
        rows: int,
        compiles: bool,
    ) -> None:
        self.policy, self.backbone, self.adapters = policy, policy.backbone, adapters
        self.cache, self.states, self.device = cache, states, cache.like.device
        self.compiler = policy.block_compiler("sampler") if compiles else None
        self.graphs: DecodeGraphs | None = None  # only the kernel's step has fixed shapes
        if all(paged_attention.serves(layer, cache.like) for layer in self.backbone.layers):
            self.graphs = DecodeGraphs(self._table_step, rows, cache.pages, states)
        self._has_cpu_kernel = cache.like.is_cpu and self._compile_for_cpu()

    def prefill(
        self, spans: list[Span], budget: int, record: bool, known: list[Tensor] | None = None
    ) -> list[Tensor]:
        """With `record`, returns the trunk's output for each span, on the host.

        If that is `known`, and the cache has what the trunk would store, the trunk is skipped.
        """
        trunks, left = [], torch.cat(known) if known else None
        for batch in prefill_batches(spans, budget):
            columns = np.concatenate([_span_inputs(span) for span in batch], 1)
            inputs = StepInputs(*self._on_device(columns))
            images = prefill_images(batch, self.device)
            attention = PrefillAttention(self.cache, batch, images)
            skipping: AbstractContextManager[None] = nullcontext()
            if left is not None:
                own, left = left[: columns.shape[1]], left[columns.shape[1] :]
                skipping = self.backbone.replaying(own[None].to(self.device))
            with (
                skipping,
                self._pass(inputs, attention, self._prefill_recurrence(batch), True) as given,
                showing(images, self.backbone.decoder),
                self.backbone.recording(record) as recorded,
            ):
                self.backbone.run(**given, use_cache=False)
            trunks += [trunk[0].cpu() for trunk in recorded]
        if not trunks:
            return []
        pieces = torch.cat(trunks).split([span.end - span.start for span in spans])
        return [piece.clone() for piece in pieces]

    def decode(self, sequences: list[Sequence], steps: int, record: bool) -> Decoded:
        """Take some steps on the device, and then read all that they wrote at once.

        A row that has no slot for a step repeats its last, and the caller drops the result.
        """
        if self.compiler and self.compiler.failed:
            self._drop_compiler()
        rows, count = [sequence.row for sequence in sequences], len(sequences)
        size = self.graphs.size_for(count) if self.graphs else count
        ahead = np.minimum(np.arange(steps)[:, None], [row.steps_with_slots - 1 for row in rows])
        positions = ahead + [sequence.position for sequence in sequences]
        draws = [
            row.uniforms[len(row.logprobs) + own] for row, own in zip(rows, ahead.T, strict=True)
        ]
        uniforms = self._on_device(np.stack(draws, 1))
        fixed = np.array([((own.row.ids or own.row.prompt)[-1], *_fixed(own)) for own in sequences])
        padded = np.pad(np.concatenate([fixed.T, positions]), ((0, 0), (0, size - count)))
        tokens, adapters, lengths, states, shifts, *positions_there = self._on_device(padded)
        tables = [sequence.table for sequence in sequences]
        by_table = self.graphs or self._suits_cpu_kernel(positions[0])
        table = self._block_table(tables, size) if by_table else None
        draw, results = TokenSampler([row.sampling for row in rows], self.device), []
        likeliest = LikeliestTokens(rows, self.device)
        for step in range(steps):
            inputs = StepInputs(tokens, positions_there[step], adapters, lengths, states, shifts)
            if self.graphs and table is not None:
                logits, trunk = self.graphs(inputs, table)
            elif table is not None:
                by_kernel = TableAttention(self.cache, table, inputs.positions)
                logits, trunk = self._step(inputs, by_kernel, True)
            else:
                by_runs = SharedRunAttention(self.cache, tables, positions[step])
                logits, trunk = self._step(inputs, by_runs, True)
            drawn, logprobs, kept = draw(logits[:count], uniforms[step])
            likeliest.note(logits, drawn)
            tokens[:count] = drawn
            parts = [part[:, None] for part in (drawn.int(), logprobs, kept.int())]
            parts += [trunk[:count]] if record else []
            results.append(torch.cat([part.view(torch.int16) for part in parts], 1))
        read = torch.stack(results, 1).cpu()  # [rows, steps, the bits of those parts]
        likeliest.store()
        return Decoded(
            read[..., :2].contiguous().view(torch.int32)[..., 0].tolist(),
            read[..., 2:4].contiguous().view(torch.float32)[..., 0].tolist(),
            read[..., 4:6].contiguous().view(torch.int32)[..., 0].tolist(),
            read[..., 6:].view(trunk.dtype) if record else read[..., 6:],
        )

    def _prefill_recurrence(self, spans: list[Span]) -> Recurrence | None:
        if not self.backbone.mixers:
            return None
        runs = [
            StateRun(span.end - span.start, span.state if span.start else None, span.state)
            for span in spans
        ]
        runs = runs if self.backbone.shares_prefixes else token_by_token(runs)
        return PackedRecurrence(runs, self.device, self.states, self.policy.switch)

    def _drop_compiler(self) -> None:
        """Graphs may hold the compiled blocks that a later check found wrong."""
        self.compiler = None
        if self.graphs and self.graphs.graphs:
            self.graphs.graphs.clear()
            self.graphs.capture(watch_syncs=False)

    def _compile_for_cpu(self) -> bool:
        """Whether the C++ kernel works. The blocks go first, so a missing compiler is said once."""
        if not self.compiler:
            return False
        padding = StepInputs(*(torch.zeros(2, dtype=torch.long) for _ in StepInputs._fields))
        self._step(padding, SharedRunAttention(self.cache, [[0], [0]], np.zeros(2, int)), True)
        layers, like = self.backbone.layers, self.cache.like
        return not self.compiler.failed and all(cpu_attention.serves(own, like) for own in layers)

    def _suits_cpu_kernel(self, positions: np.ndarray) -> bool:
        """It reads a shared prefix for each row, so with much work matrix products are faster."""
        layer = self.backbone.layers[0]
        work = positions.sum() * layer.heads * layer.key_width
        return self._has_cpu_kernel and bool(work <= _MOST_FOR_CPU_KERNEL)

    def _block_table(self, tables: list[list[int]], size: int) -> Tensor:
        table = np.zeros((size, max(map(len, tables))), dtype=np.int32)
        for line, own in zip(table, tables, strict=False):
            line[: len(own)] = own
        return self._on_device(table)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def _table_step(self, inputs: StepInputs, table: Tensor) -> StepOutputs:
        """It never reads from the device, so a CUDA graph can hold it."""
        return self._step(inputs, TableAttention(self.cache, table, inputs.positions), False)

    def _step(self, inputs: StepInputs, attention: Attention, may_sync: bool) -> StepOutputs:
        with self._pass(
            inputs, attention, StepRecurrence(self.states, inputs.states), may_sync
        ) as given:
            logits, hidden, trunk = self.backbone.decode(**given)
        return StepOutputs(self.policy.guided(logits, hidden), trunk)

    @contextmanager
    def _pass(
        self,
        inputs: StepInputs,
        attention: Attention,
        recurrence: Recurrence | None,
        may_sync: bool,
    ) -> Iterator[dict[str, Any]]:
        """Gives the model's inputs. Prefills and decode steps are both one packed row."""
        step = recurrence if isinstance(recurrence, StepRecurrence) else None
        with (
            self.adapters.in_use(inputs.adapters),
            rope.sequence_lengths(self.backbone.model, inputs.lengths[None]),
            self.compiler.compiled(may_sync, step) if self.compiler else nullcontext(),
            mixing(self.backbone.mixers, recurrence),
        ):
            positions = inputs.positions + inputs.shifts
            yield inputs_with_attention(attention, inputs.tokens[None], positions[None])


def _span_inputs(span: Span) -> np.ndarray:
    """The fields of `StepInputs`, as [fields, tokens]."""
    row, positions = span.sequence.row, np.arange(span.start, span.end)
    ids = (row.prompt + row.ids)[span.start : span.end]
    return np.stack(np.broadcast_arrays(ids, positions, *_fixed(span.sequence)))


def _fixed(sequence: Sequence) -> tuple[int, int, int, int]:
    """The fields of `StepInputs` that are the same for all its tokens."""
    row = sequence.row
    return row.adapter, row.longest, sequence.state, row.layout.shift if row.layout else 0
