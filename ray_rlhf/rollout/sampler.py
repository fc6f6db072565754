"""The built-in sampler: a step's prompts through the engine, or through the padded decoder."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, zip_longest

import torch

from ray_rlhf.config.limits import Limits
from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.records import Finished, Request, Response, TrialWeights, TrunkOutput, Weights
from ray_rlhf.envs.pool import WorkerPool
from ray_rlhf.models import rope
from ray_rlhf.models.loading.classes import context_length
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.budgets import CacheBudget, FeatureBudget, TrunkBudget, fitting_rows
from ray_rlhf.rollout.engine import EngineSpec, SamplingEngine
from ray_rlhf.rollout.episode_source import EpisodeSource
from ray_rlhf.rollout.episodes import Episodes, with_episode
from ray_rlhf.rollout.padded_decoder import PaddedDecoder
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.rollout.trial_adapters import Adapter, put_in_policy, read_adapter
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.text.detokenizer import Detokenizer
from ray_rlhf.text.tokenizer import end_tokens

_FEWEST_PREFILL_TOKENS = 256


class NativeSampler:
    """A `Request` of prompts goes in, and responses with log-probs and text come out."""

    def __init__(self, spec: SamplerSpec, policy: Policy | None = None) -> None:
        """Sample from `policy` if one is given, and otherwise load one."""
        self.spec, episodes = spec, spec.episodes
        pool = WorkerPool(episodes.env, episodes.sandbox) if episodes else None
        self.policy = policy or Policy(spec.model, learning=False)
        self.backbone, tokenizer = self.policy.backbone, self.policy.base.tokenizer
        ends = end_tokens(tokenizer, self.policy.model)
        self.stop_criteria = StopCriteria(ends, Detokenizer(tokenizer))
        self.version: int | None = None
        self._trials: list[tuple[Adapter, int]] = []  # by slot: each one's adapter and depth
        self._depths = set[int]()  # that the backbone is cut for
        if policy is None:
            prepack(self.policy.model, spec.rows)
        context = context_length(self.policy.model.config)
        self.limits = Limits.of(spec.model.lengths, context, self.backbone.seq2seq)
        self.cache_budget = CacheBudget(spec, self.policy, self.limits)
        self.engine_spec = EngineSpec(
            fitting_rows(spec, self.policy),
            self.cache_budget.first,
            spec.model.micro_batch_tokens,
            spec.compile,
            spec.cuda_graphs,
        )
        self._engine: SamplingEngine | None = None
        self._longest = 1  # the longest row so far, which the cache must hold
        self._captures = self._watches_syncs = True
        # Now, since with staleness a learner's thread may use the GPU when the first request comes.
        while self.backbone.layers and not self._engine:
            with suppress(torch.OutOfMemoryError):
                _ = self.engine
            if not self._engine:
                self._reduce_memory(self.engine_spec.rows)
        self._watches_syncs = False
        self.episodes = pool and EpisodeSource(spec, pool, self.stop_criteria, self.limits)

    @property
    def engine(self) -> SamplingEngine:
        if not self._engine:
            engine = SamplingEngine(self.policy, self.stop_criteria, self.engine_spec)
            if self._captures:
                self._captures = engine.capture_graphs(alone=self._watches_syncs)
            self._engine = engine
        return self._engine

    def load(self, weights: Weights | TrialWeights) -> None:
        if isinstance(weights, TrialWeights):
            self._load_trials(weights)
        elif weights.version != self.version:
            layers = len(self.policy.trainable["policy"])
            self.policy.import_weights(weights.payload)
            self.version = weights.version
            if len(self.policy.trainable["policy"]) != layers:  # a stored run may adapt more
                self.release()

    @torch.no_grad()
    def generate(self, request: Request) -> Iterator[Finished]:
        """If the GPU runs out of memory, the unfinished rows start again, fewer at a time."""
        if any(request.images or ()):  # their features get the other half
            request = replace(request, cache_bytes=request.cache_bytes // 2)
        left, lengths = set(range(len(request.prompts))), list[int]()
        self._resize_cache(self.cache_budget.size_for(request, self.engine_spec.cache_tokens))
        while left:
            try:
                for finished in (self._episodes if request.tasks else self._turns)(request, left):
                    left -= finished.responses.keys()
                    lengths += [len(response.ids) for response in finished.responses.values()]
                    yield finished
                self.cache_budget.note(lengths)
                return
            except torch.OutOfMemoryError:
                pass  # its traceback holds the tensors, so they are freed only after this block
            self._reduce_memory(len(left))

    def release(self) -> None:
        """Free the KV cache and the CUDA graphs. The next request makes them again."""
        self._engine = None
        gc.collect()
        torch.cuda.empty_cache()

    def close(self) -> None:
        """End the processes of the tools and environments."""
        if self.episodes:
            self.episodes.close()

    def _load_trials(self, weights: TrialWeights) -> None:
        self._trials = [(read_adapter(own), own.depth) for own in weights.adapters]
        depths = {depth for _, depth in self._trials}
        if not (depths <= self._depths and weights.slots == self.engine_spec.adapters):
            self._depths = depths
            self.engine_spec = replace(self.engine_spec, adapters=weights.slots, shares_trunk=True)
            self.release()
            if self.backbone.layers:
                self.backbone.cut_for(depths)

    def _turns(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        rows, sampling = list[Row](), replace(self.spec.sampling, temperature=request.temperature)
        limits = self.limits.with_response(request.max_new_tokens)
        for index, (prompt, seed) in enumerate(zip(request.prompts, request.seeds, strict=True)):
            context, room = [] if self.backbone.seq2seq else prompt, limits.room(len(prompt))
            images = request.images_of(index)
            rows.append(
                Row(index, prompt, context, Uniforms(seed), False, room, sampling, 0, images)
            )
        for row, (slot, temperature) in zip(rows, request.trials or (), strict=False):
            row.adapter, row.sampling = slot, replace(sampling, temperature=temperature)
            depth = self._trials[slot][1]
            row.trunk_part = self.backbone.trunk_part(depth) if self.backbone.layers else None
        worthwhile = self.backbone.replays or self.backbone.seq2seq
        positions = request.cache_bytes // self._position_bytes if worthwhile else 0
        trunks = TrunkBudget(
            [row for row in rows if row.trunk_part is not None], positions, limits.expected.response
        )
        features = FeatureBudget(request.cache_bytes)
        for finished, steps in self._decode([row for row in rows if row.index in wanted]):
            trunks.charge(finished)
            yield Finished({row.index: self._response(row, features) for row in finished}, steps)

    def _episodes(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        assert self.episodes and request.tasks
        limits = self.limits.with_response(request.max_new_tokens)
        limit = limits.longest(max(map(len, request.prompts)))
        paged = self.backbone.packs(limit) and limit <= rope.short_limit(self.policy.model)
        spare = (
            request.cache_bytes // self._position_bytes if self.backbone.replays and paged else 0
        )
        features = FeatureBudget(request.cache_bytes)
        group = max(Counter(request.tasks[index].group_seed for index in wanted).values())
        with self.episodes.start(request, wanted, keeps_trunk=lambda: spare > 0) as episodes:
            decoding = self._play(episodes, limit) if paged else episodes.turn_by_turn(self._decode)
            for steps in decoding:
                responses = {}
                for row, episode in episodes.take_finished().items():
                    spare -= len(row.ids) + len(row.prompt) // group if row.keeps_trunk else 0
                    row.keeps_trunk &= spare >= 0
                    responses[row.index] = with_episode(self._response(row, features), row, episode)
                yield Finished(responses, steps)

    def _play(self, episodes: Episodes, longest: int) -> Iterator[int]:
        """Yield the steps taken after each host sync, or each wait for a call."""
        engine = self._prepared_engine(longest)
        while episodes.pending:
            before = engine.decode_steps
            for row in episodes.poll(idle=not engine.can_step):
                engine.add_request(row)
            for row in engine.step():
                episodes.end_turn(row)
            for row in episodes.take_released():
                engine.remove(row)
            yield engine.decode_steps - before

    def _decode(self, rows: list[Row]) -> Iterator[tuple[list[Row], int]]:
        """A row is not slowed by a length that it may never reach.

        Longrope's frequencies change at some length, and at another a model may stop being packed.
        Rows first decode up to each of those, and one that gets there is prefilled again.
        """
        most = {row: row.limit for row in rows}
        bounds = {rope.short_limit(self.policy.model) + 1, self.backbone.longest_packed, math.inf}
        for bound in sorted(bounds):
            for row in rows:
                row.limit = int(min(max(bound - len(row.prompt), 0), most[row]))
                row.keeps_trunk &= not (row.ids and row.room)
            if going := [row for row in rows if row.room]:
                longest = max(len(row.prompt) + row.limit for row in going)
                for done, steps in self._finish(going, longest):
                    yield [row for row in done if row.ended or row.limit == most[row]], steps

    def _finish(self, rows: list[Row], longest: int) -> Iterator[tuple[list[Row], int]]:
        """Yield the rows as they finish, and the steps taken meanwhile."""
        if not self.backbone.packs(longest):
            decoder = PaddedDecoder(self.policy, self.stop_criteria)
            for slot, some in groupby(rows, lambda row: row.adapter):
                own = list(some)
                if self._trials:
                    put_in_policy(self._trials[slot][0], self.policy)
                    for row in own:
                        row.keeps_trunk = False
                yield from decoder.decode(own, self.engine_spec.rows)
            return
        engine = self._prepared_engine(longest)
        for row in rows:
            engine.add_request(row)
        while engine.can_step:
            before = engine.decode_steps
            yield engine.step(), engine.decode_steps - before

    def _prepared_engine(self, longest: int) -> SamplingEngine:
        """With no rows, and with the trials' adapters, or else the policy's as it is now."""
        self._longest = max(self._longest, longest)
        if self.engine_spec.cache_tokens < longest <= (self.spec.cache_tokens or math.inf):
            self._resize_cache(longest)
        self.engine.clear()
        adapters = [own for own, _ in self._trials] or [self.policy.adapters.get("policy", {})]
        for slot, adapter in zip_longest(range(self.engine_spec.adapters), adapters):
            self.engine.adapters.load(slot, adapter or {})
        return self.engine

    def _resize_cache(self, tokens: int) -> None:
        if tokens != self.engine_spec.cache_tokens:
            self.engine_spec = replace(self.engine_spec, cache_tokens=tokens)
            self.release()

    def _reduce_memory(self, rows: int) -> None:
        spec, slots = self.engine_spec, min(self.engine_spec.rows, rows)
        self.engine_spec = replace(
            spec,
            rows=max(slots // 2, 1),
            cache_tokens=_halved(spec.cache_tokens, self._longest),
            prefill_tokens=_halved(spec.prefill_tokens, _FEWEST_PREFILL_TOKENS),
        )
        if self.engine_spec == spec:
            raise RunError(
                "the sampler ran out of GPU memory with one row at a time. Lower "
                "rollout.max_new_tokens or data.max_prompt_tokens, set model.quantization=nf4, or "
                "set rollout.workers=0 so that it shares the learner's weights"
            )
        self.cache_budget.most = self.engine_spec.cache_tokens
        self.release()
        settings = f"rollout.chunk_size={self.engine_spec.rows}"
        if self.backbone.layers:
            settings += f" rollout.kv_cache_tokens={self.engine_spec.cache_tokens}"
        notices.post(
            f"The sampler ran out of GPU memory, and goes on with {self.engine_spec.rows} rows at "
            f"once; {settings} would start so"
        )

    def _response(self, row: Row, features: FeatureBudget) -> Response:
        images = features.take(row)
        trunk = TrunkOutput((), None, None, images) if images else None
        if row.keeps_trunk:
            hidden = torch.cat(row.response_trunk).cpu() if row.response_trunk else None
            trunk = TrunkOutput(row.prompt_trunk, hidden, row.encoded, images)
            row.response_trunk = []
        return last_turn(row, self.stop_criteria).with_trunk(trunk)

    @property
    def _position_bytes(self) -> int:
        model = self.policy.model
        return model.config.get_text_config().hidden_size * model.dtype.itemsize


def _halved(size: int, least: int) -> int:
    return min(size, max(size // 2, least))
