"""The two ways in which served rows decode, one step at a time: paged, and padded."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

from ray_rlhf.models import rope
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.engine import EngineSpec, SamplingEngine
from ray_rlhf.rollout.padded_batch import caching_of
from ray_rlhf.rollout.padded_decoder import PaddedDecoder, chunks
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.served.shared_base import Adapter


class Lane(Protocol):
    slots: int  # the most rows that decode at once

    @property
    def started(self) -> Collection[Row]:
        """The rows that the last step may have computed on."""

    def add(self, row: Row) -> None: ...

    def remove(self, row: Row) -> None:
        """Take a row out, if it is still there."""

    def clear(self) -> None:
        """Remove every row. Each keeps its tokens, and may be added again."""

    def step(self) -> None: ...


class PagedLane:
    """Continuous batching, in the engine."""

    def __init__(
        self, policy: Policy, stop_criteria: StopCriteria, adapters: list[Adapter], spec: EngineSpec
    ) -> None:
        self.slots, spec = spec.rows, replace(spec, adapters=len(adapters) or 1)
        self.engine = SamplingEngine(policy, stop_criteria, spec)
        for slot, adapter in enumerate(adapters):
            self.engine.adapters.load(slot, adapter)
        self.engine.capture_graphs()

    @property
    def started(self) -> Collection[Row]:
        sequences = self.engine.scheduler.sequences
        return {row for row, own in sequences.items() if own.table or own.prompt_pages}

    def add(self, row: Row) -> None:
        self.engine.add_request(row)

    def remove(self, row: Row) -> None:
        if row in self.engine.scheduler.sequences:
            self.engine.remove(row)

    def clear(self) -> None:
        self.engine.clear()

    def step(self) -> None:
        self.engine.scheduler.slots = self.slots
        self.engine.step()


class _Chunk(NamedTuple):
    rows: list[Row]
    steps: Iterator[None]


class PaddedLane:
    """Rows of one adapter that arrive together form a chunk, and the chunks take turns."""

    def __init__(
        self, policy: Policy, stop_criteria: StopCriteria, roles: list[tuple[str, ...]], slots: int
    ) -> None:
        """`roles` has the names of the adapters that are active for each `Row.adapter`."""
        self.policy, self.roles, self.slots = policy, roles, slots
        self.decoder = PaddedDecoder(policy, stop_criteria)
        self.waiting: dict[Row, None] = {}
        self.chunks: list[_Chunk] = []
        self.started: Collection[Row] = ()
        if not policy.backbone.layers:  # now, and not at the first call
            caching_of(policy.backbone)

    def add(self, row: Row) -> None:
        self.waiting[row] = None

    def remove(self, row: Row) -> None:
        self.waiting.pop(row, None)
        if row.room:
            row.ended = True  # so its chunk drops it
        for chunk in self.chunks:
            if row in chunk.rows:
                chunk.rows.remove(row)
        self.chunks = [chunk for chunk in self.chunks if chunk.rows]

    def clear(self) -> None:
        self.waiting, self.chunks, self.started = {}, [], ()

    def step(self) -> None:
        self._admit()
        for chunk in self.chunks:
            self.started, self.policy.switch.active = chunk.rows, self.roles[chunk.rows[0].adapter]
            next(chunk.steps)
        self.started = ()

    def _admit(self) -> None:
        free = self.slots - sum(len(chunk.rows) for chunk in self.chunks)
        alike, backbone = defaultdict(list), self.policy.backbone
        for row in list(islice(self.waiting, max(free, 0))):
            del self.waiting[row]
            is_long = row.longest > rope.short_limit(backbone.model)
            alike[row.adapter, is_long, len(row.ids) if backbone.seq2seq else 0].append(row)
        for rows in alike.values():
            for chunk in chunks(rows, self.slots, caching_of(backbone)):
                self.chunks.append(_Chunk(list(chunk), self.decoder.steps(chunk, [])))
