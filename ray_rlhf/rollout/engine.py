"""The sampling engine: continuous batching over a paged KV cache, with `add_request` and `step`."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ray_rlhf.core.errors import InputError
from ray_rlhf.models import rope
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.vision.features import prefix_key
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, KVCache, pages_for
from ray_rlhf.rollout.pages import PageWork, PromptPage, Sequence, Span
from ray_rlhf.rollout.prefill import first_twins
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.scheduler import Scheduler
from ray_rlhf.rollout.stacked_lora import StackedLora
from ray_rlhf.rollout.states import StateCache
from ray_rlhf.rollout.step_runner import StepRunner

# Decode steps between two host syncs. A row that ends in between idles until the next.
_STEPS_PER_SYNC = {"cpu": 1, "cuda": 12}
_EXTRA_PAGES = 2  # for padding rows, and for the copy of a prompt's last page


@dataclass(frozen=True)
class EngineSpec:
    rows: int  # the most that decode at once
    cache_tokens: int
    prefill_tokens: int  # in one pass
    compile: bool = False
    cuda_graphs: bool = True  # on a GPU
    adapters: int = 1  # how many a batch can mix
    rank: int = 0  # the highest of theirs, if it is above the policy's
    shares_trunk: bool = False  # no adapter whose rows have a `trunk_part` reaches into the trunk


class SamplingEngine:
    """Each request is a `Row`, with its own sampling parameters and the slot of its adapter.

    A row gets the tokens that it would get alone. `adapters.load` fills a slot, and slot 0 starts
    as the policy's own adapter. The model must be one that `Backbone.packs`.
    """

    @torch.no_grad()
    def __init__(self, policy: Policy, stop_criteria: StopCriteria, spec: EngineSpec) -> None:
        self.policy, self.stop_criteria, self.spec = policy, stop_criteria, spec
        like = policy.model.get_input_embeddings().weight.new_empty(0)
        pages = pages_for(spec.cache_tokens) + _EXTRA_PAGES
        self.cache = KVCache(policy.backbone.layers, pages, like)
        self.states = StateCache(policy.backbone.mixers, spec.rows, like.device)
        self.adapters = StackedLora(policy, spec.adapters, spec.rank)
        self.adapters.load(0, policy.adapters.get("policy", {}))
        self.runner = StepRunner(
            policy, self.adapters, self.cache, self.states, spec.rows, spec.compile
        )
        self.decode_steps = 0
        self.clear()

    @torch.no_grad()
    def capture_graphs(self, alone: bool = True) -> bool:
        """Whether it now has CUDA graphs. `alone` says that no other thread uses the GPU."""
        graphs = self.runner.graphs
        if graphs and self.spec.cuda_graphs:
            graphs.capture(watch_syncs=alone)
        return bool(graphs and graphs.graphs)

    @property
    def can_step(self) -> bool:
        """False if every row is finished or paused, or waits for a paused row's pages."""
        return self.scheduler.can_decode

    def add_request(self, row: Row) -> None:
        """Queue a new row, or an episode's row that has its next turn to write."""
        if (tokens := len(row.prompt) + row.limit) > self.spec.cache_tokens:
            raise InputError(
                f"sample {row.index} may reach {tokens} tokens with its prompt of "
                f"{len(row.prompt)}, but rollout.kv_cache_tokens is {self.spec.cache_tokens}; "
                "raise that, or lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        if not 0 <= row.adapter < self.spec.adapters:
            raise InputError(f"sample {row.index} names adapter {row.adapter}, which is not loaded")
        if row.images and row.prompt[-1] == self.policy.backbone.placeholder:
            raise InputError(f"the prompt of sample {row.index} ends with an image; add some text")
        is_long = row.longest > rope.short_limit(self.policy.model)
        row.keeps_trunk &= self.policy.backbone.replays and row.trunk_part is not None
        key = prefix_key(row.prompt, row.images, self.policy.backbone.placeholder)
        version, whole = self.adapters.versions[row.adapter], key if self.states.slots else ()
        self.scheduler.add(row, (row.adapter, version, is_long, whole), key)

    @torch.no_grad()
    def step(self) -> list[Row]:
        """Admit rows, and decode up to the next host sync. Returns the rows that ended a turn.

        An episode's row stays in the engine, paused, until it is added again or removed.
        """
        scheduler, steps = self.scheduler, _STEPS_PER_SYNC[self.cache.like.device.type]
        self._prepare_cache(scheduler.schedule(steps))
        if running := scheduler.running:
            self._decode(running, min(steps, max(sequence.row.room for sequence in running)))
        ended = [sequence.row for sequence in scheduler.retire()]
        for row in ended:
            if not row.multi_turn:
                self.remove(row)
        return ended

    def remove(self, row: Row) -> None:
        """Take a row out, finished or not, and free its pages."""
        self.scheduler.remove(row)

    def clear(self) -> None:
        """Remove every row."""
        spec = self.spec
        self.scheduler = Scheduler(
            self.cache.pages, spec.rows, spec.prefill_tokens, self.states.slots
        )

    def _prepare_cache(self, work: PageWork) -> None:
        budget = self.spec.prefill_tokens
        prefills = work.prompts or work.responses
        record = bool(prefills) and any(row.keeps_trunk for row in self.scheduler.sequences)
        for sequence in (*(span.sequence for span in work.prompts), *self.scheduler.running):
            sequence.row.lay_out(self.policy.features)
        self.cache.erase(work.erase)
        self.states.erase(work.erase_states)
        for span, trunk in zip(
            work.prompts, self._prefill_prompts(work.prompts, record), strict=False
        ):
            pages = span.sequence.prompt_pages[span.start // PAGE_TOKENS :]
            own = self._own_part(span.sequence, trunk).contiguous()
            for number, page in enumerate(pages, 1):
                page.trunk, page.trunk_end = own, number * PAGE_TOKENS
        self.cache.copy(work.copy)
        self.states.copy(work.copy_states)
        trunks = self.runner.prefill(work.responses, budget, record)
        for span, trunk in zip(work.responses, trunks, strict=False):
            _record(span.sequence, span.start, self._own_part(span.sequence, trunk))

    def _prefill_prompts(self, spans: list[Span], record: bool) -> list[Tensor]:
        """If adapters differ only above the trunk, their prompt goes through the trunk once."""
        budget, backbone = self.spec.prefill_tokens, self.policy.backbone
        twins = first_twins(spans) if self.spec.shares_trunk and backbone.replays else {}
        trunks: list[Tensor] = []
        for follows, some in groupby(range(len(spans)), twins.__contains__):
            numbers, known = list(some), None
            if follows:
                pairs = [(spans[twins[number]], spans[number]) for number in numbers]
                self.cache.copy(
                    [pair for a, b in pairs for pair in zip(a.pages, b.pages, strict=True)]
                )
                self.states.copy([(first.state, own.state) for first, own in pairs if own.state])
                known = [backbone.part_of(trunks[twins[number]], 0) for number in numbers]
            own = [spans[number] for number in numbers]
            trunks += self.runner.prefill(own, budget, record or bool(twins), known)
        return trunks

    def _own_part(self, sequence: Sequence, trunks: Tensor) -> Tensor:
        return self.policy.backbone.part_of(trunks, sequence.row.trunk_part or 0)

    def _decode(self, sequences: list[Sequence], steps: int) -> None:
        record = any(sequence.row.keeps_trunk for sequence in sequences)
        # A turn that ends between two syncs would leave a recurrent state that has read too far.
        episodes = {own: own.cached for own in sequences if own.row.multi_turn and own.state}
        restore = self.states.snapshot([own.state for own in episodes] if steps > 1 else [])
        decoded = self.runner.decode(sequences, steps, record)
        self.decode_steps += steps
        for number, sequence in enumerate(sequences):
            row, start = sequence.row, sequence.position
            own = decoded.tokens[number], decoded.logprobs[number], decoded.kept[number]
            for token, logprob, kept in zip(*own, strict=True):
                if row.room:
                    self.stop_criteria.append(row, token, logprob, kept)
            sequence.cached = sequence.position
            if row.keeps_trunk:
                trunks = decoded.trunk[number, : sequence.position - start]
                _record(sequence, start, self._own_part(sequence, trunks))
        early = []
        for place, (sequence, start) in enumerate(episodes.items()):
            if sequence.position < start + steps:  # its next prefill reads these steps again
                sequence.cached = start
                early.append(place)
        if early:
            restore(early)


def _record(sequence: Sequence, start: int, trunk: Tensor) -> None:
    """Keep the trunk's output from position `start` on, but for what a preempted row has."""
    row, pages = sequence.row, sequence.prompt_pages
    if not row.response_trunk:
        row.keeps_trunk &= all(page.trunk is not None for page in pages)
        row.prompt_trunk = _prompt_trunk(pages) if row.keeps_trunk else ()
    if row.keeps_trunk:
        # A view would keep the whole batch's output, beyond `rollout.cache_gb`.
        row.response_trunk.append(trunk[max(sequence.recorded - start, 0) :].clone())
        sequence.recorded = start + len(trunk)


def _prompt_trunk(pages: list[PromptPage]) -> tuple[Tensor, ...]:
    """A piece for each span that the pages came from. Rows with the same pages share the pieces."""
    pieces = []
    for _, of_span in groupby(pages, lambda page: id(page.trunk)):
        *_, last = of_span
        assert last.trunk is not None
        if last.piece is None:  # a view would be sent to the learner with all that it is a view of
            whole = last.trunk_end >= len(last.trunk)
            last.piece = last.trunk if whole else last.trunk[: last.trunk_end].clone()
        pieces.append(last.piece)
    return tuple(pieces)
