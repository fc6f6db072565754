"""Continuous batching over a paged KV cache, for models that can use our attention."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.models import rope
from ray_rlhf.models.batching import KEYS_PER_TOKEN
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.prefixes import Segment
from ray_rlhf.rollout.decode_step import DecodeStep, StepInputs
from ray_rlhf.rollout.episodes import Episodes
from ray_rlhf.rollout.fused_lora import FusedLora
from ray_rlhf.rollout.kv_cache import KVCache, Pool
from ray_rlhf.rollout.prefill import prefill
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.scheduler import Scheduler
from ray_rlhf.rollout.step_runner import StepRunner
from ray_rlhf.rollout.token_sampling import TokenSampler

# Decode steps between two host syncs. A row that ends in between idles until the next.
_STEPS_PER_SYNC = {"cpu": 1, "cuda": 12}
_PADDING = Segment(None, ())  # holds the first page of `responses`, where padding rows write


class PagedDecoder:
    """Rows in; the same rows out as they finish, with their tokens, log-probs and trunk outputs."""

    def __init__(
        self,
        policy: Policy,
        token_sampler: TokenSampler,
        stop_criteria: StopCriteria,
        compile_setting: bool | Literal["auto"],
    ) -> None:
        self.backbone, self.stop_criteria = policy.backbone, stop_criteria
        self.like = policy.model.get_input_embeddings().weight.new_empty(0)
        self.adapters = FusedLora(policy)
        self.cache = KVCache(*(Pool(self.backbone.layers, 1, self.like) for _ in range(3)))
        self.runner = StepRunner(
            DecodeStep(self.backbone, self.cache, token_sampler), compile_setting
        )
        # The longest sequence, for longrope.
        self.longest = self.like.new_zeros(1, 1, dtype=torch.long)
        self.trunks: dict[Segment, Tensor] = {}  # of the prompts
        self.written: Counter[Row] = Counter()  # tokens in each row's own pages

    def decode(
        self, rows: list[Row], temperature: float, slots: int, budget: int
    ) -> Iterator[tuple[list[Row], int]]:
        """After each host sync, yield the rows that have finished and the steps taken.

        At most `slots` rows decode at once, and a prefill takes about `budget` tokens.
        """
        slots = min(slots, len(rows))
        group = max(len(list(same)) for _, same in groupby(rows, lambda row: row.prompt))
        self._prepare(min(group, slots), slots)
        self.longest.fill_(max(len(row.prompt) + row.limit - 1 for row in rows))
        self._begin(
            Scheduler(rows, self.cache, slots, budget), any(row.keeps_trunk for row in rows)
        )
        while self.scheduler.can_decode:
            steps = self._step(temperature)
            yield self._with_trunks(self.scheduler.retire()), steps

    def decode_episodes(
        self,
        episodes: Episodes,
        temperature: float,
        slots: int,
        budget: int,
        group: int,
        record: bool,
    ) -> Iterator[int]:
        """Yield the steps taken after each host sync, or each wait. `group` rows share a prompt."""
        self._prepare(min(group, slots), slots)
        self.longest.fill_(1)
        self._begin(scheduler := Scheduler([], self.cache, slots, budget), record)
        while episodes.pending:
            scheduler.add(episodes.poll(idle=not scheduler.can_decode))
            steps = self._step(temperature) if scheduler.can_decode else 0
            for row in scheduler.retire():
                episodes.end_turn(row)
            scheduler.free(self._with_trunks(list(episodes.finished)))
            yield steps

    def release(self, forget_size: bool = False) -> None:
        """Give the cache's memory back."""
        self.runner.forget_graphs()
        self.trunks = {}
        for pool in self.cache:
            pool.clear(release=True)
            pool.capacity *= not forget_size

    def _begin(self, scheduler: Scheduler, record: bool) -> None:
        self.scheduler, self.record = scheduler, record and self.backbone.replays
        self.trunks, self.written = {}, Counter()

    def _step(self, temperature: float) -> int:
        """Fill the free slots, and decode up to the next host sync. Returns the steps taken."""
        scheduler = self.scheduler
        with self.adapters.in_use(), rope.sequence_lengths(self.backbone.model, self.longest):
            self._prefill_observations(scheduler.resume())
            for segments in scheduler.admit():
                self._allocate()
                self.trunks |= prefill(self.backbone, self.cache, segments, self.record)
            steps = _STEPS_PER_SYNC["cuda" if self.like.is_cuda else "cpu"]
            steps = min(steps, max(row.room for row in scheduler.active))
            for row in scheduler.active:
                tokens = self.written[row] + min(steps, row.room + row.multi_turn)
                self.cache.responses.reserve(scheduler.responses[row], tokens)
            self._allocate()
            self._advance(steps, temperature)
        return steps

    def _prefill_observations(self, rows: list[Row]) -> None:
        """Append to each row's own pages all that they lack but its last token."""
        budget, unread = self.scheduler.budget, deque(rows)
        while unread:
            within: dict[Segment, Segment] = {}
            batch: dict[Segment, Row] = {}
            tokens = keys = 0
            while unread and tokens < budget and keys < KEYS_PER_TOKEN * budget:
                row = unread.popleft()
                response, written = self.scheduler.responses[row], self.written[row]
                own = (row.prompt[-1], *row.ids[:-1])
                held = Segment(response.parent, own[:written])
                new = Segment(held, own[written : written + budget - tokens])
                if not new.ids:
                    continue
                within |= {held: response, new: response}
                batch[new], tokens, keys = row, tokens + len(new.ids), keys + new.end
                self.written[row] += len(new.ids)
                self.cache.responses.reserve(response, self.written[row])
                if self.written[row] < len(own):
                    unread.append(row)
            if batch:
                self._allocate()
                trunks = prefill(self.backbone, self.cache, list(batch), self.record, within)
                for segment, trunk in trunks.items():
                    batch[segment].response_trunk += [trunk] * batch[segment].keeps_trunk

    def _with_trunks(self, finished: list[Row]) -> list[Row]:
        for row in finished:
            if self.record and row.keeps_trunk:
                path = self.scheduler.responses[row].path[:-1]
                row.prompt_trunk = tuple(self.trunks[one] for one in path)
        return finished

    def _prepare(self, group: int, slots: int) -> None:
        self.adapters.refresh()
        for pool, rows_per_page in zip(self.cache, (1, group, slots), strict=True):
            if pool.rows_per_page != rows_per_page:
                self.runner.forget_graphs()
            pool.rows_per_page = rows_per_page
            pool.clear()
        if self.runner.captures or self.runner.compile_at is not None:
            self.cache.responses.reserve(_PADDING, 1)

    def _allocate(self) -> None:
        moved = [pool.allocate() for pool in self.cache]
        if any(moved):
            self.runner.forget_graphs()

    def _advance(self, steps: int, temperature: float) -> None:
        """Take some steps on the device, and then read all that they wrote at once."""
        scheduler, written, record = self.scheduler, self.written, self.record
        tokens, positions, slots, uniforms, tables = self._inputs(steps)
        results = []
        for step in range(steps):
            inputs = StepInputs(tokens, positions[step], slots[step], uniforms[step], tables)
            tokens, logprobs, trunk, _ = self.runner(inputs, temperature)
            tokens = tokens.clone()
            parts = [tokens.int()[:, None], logprobs[:, None], *[trunk] * record]
            results.append(torch.cat([part.view(torch.int16) for part in parts], 1))
        read = torch.stack(results, 1).cpu()  # [rows, steps, the bits of those parts]
        ids = read[..., :2].contiguous().view(torch.int32)[..., 0].tolist()
        values = read[..., 2:4].contiguous().view(torch.float32)[..., 0].tolist()
        for number, row in enumerate(scheduler.active):
            taken = 0
            while taken < steps and row.room:
                self.stop_criteria.append(row, ids[number][taken], values[number][taken])
                taken += 1
            written[row] += taken
            if record and row.keeps_trunk:
                row.response_trunk.append(read[number, :taken, 4:].view(trunk.dtype))

    def _inputs(self, steps: int) -> StepInputs:
        """The first step's tokens, and the rest with a leading axis of steps.

        A row that reaches its limit on the way repeats its last slot, and the result is dropped.
        An episode's row uses the slot after that, since its next turn will read the last.
        """
        scheduler, written = self.scheduler, self.written
        size = self.runner.rows(len(scheduler.active), scheduler.slots)
        tokens, positions = np.zeros(size, dtype=np.int64), np.zeros((steps, size), dtype=np.int64)
        slots, uniforms = np.zeros((steps, 2, size), dtype=np.int64), np.zeros((steps, size))
        attending: defaultdict[Segment, list[int]] = defaultdict(list)
        for number, row in enumerate(scheduler.active):
            response = scheduler.responses[row]
            ahead = np.minimum(np.arange(steps), row.room - 1 + row.multi_turn)
            tokens[number] = (row.ids or row.prompt)[-1]
            positions[:, number] = response.start + written[row] + ahead
            slots[..., number] = self.cache.responses.slots(response, written[row] + ahead).T
            uniforms[:, number] = row.uniforms[len(row.logprobs) + ahead]
            for segment in response.path:
                attending[segment].append(number)
        tables = {
            number: pool.table(attending, pages, size)
            for number, pool in enumerate(self.cache)
            if (pages := self.runner.pages(pool.used, pool.capacity))
        }
        arrays = tokens, positions, slots, uniforms
        return StepInputs._make(
            [*(torch.from_numpy(a).to(self.like.device) for a in arrays), tables]
        )
