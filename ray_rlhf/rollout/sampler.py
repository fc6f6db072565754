"""The built-in sampler."""

import gc
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch

from ray_rlhf import notices
from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.episode import EpisodeRunner
from ray_rlhf.envs.pool import WorkerPool
from ray_rlhf.errors import RunError
from ray_rlhf.models import rope
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.tokenizer import end_tokens
from ray_rlhf.records import Finished, Request, Response, TrunkOutput, Weights
from ray_rlhf.responses import opens_reasoning
from ray_rlhf.rollout.detokenizer import Detokenizer
from ray_rlhf.rollout.episodes import Episodes, with_episode
from ray_rlhf.rollout.padded_decoder import PaddedDecoder
from ray_rlhf.rollout.paged_decoder import PagedDecoder
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.token_sampling import TokenSampler

_FEWEST_PREFILL_TOKENS = 256
_TAG_TOKENS = 24  # the end of a prompt that may hold a tag such as `<think>`


class NativeSampler:
    """A `Request` of prompts goes in, and responses with log-probs and text come out."""

    def __init__(self, config: Config, policy: Policy | None = None) -> None:
        """Sample from `policy` if one is given, and otherwise load one."""
        self.config, self.settings = config, config.rollout
        self.pool = WorkerPool(config.env, config.sandbox) if config.env else None
        self.policy = policy or Policy(config, learning=False)
        self.backbone, tokenizer = self.policy.backbone, self.policy.base.tokenizer
        algorithm = config.algorithm
        guidance = algorithm.decode_beta if isinstance(algorithm, ILQLSettings) else 0.0
        self.token_sampler = TokenSampler(
            self.settings.top_k, self.settings.top_p, self.policy.q_heads, guidance
        )
        detokenizer = Detokenizer(tokenizer, self.settings.stop)
        self.stop_criteria = StopCriteria(end_tokens(tokenizer, self.policy.model), detokenizer)
        self.slots = not_auto(config.rollout.chunk_size)
        self.prefill_tokens = not_auto(config.learner.micro_batch_tokens)
        self.version: int | None = None
        if policy is None:
            prepack(self.policy.model, self.slots)
        if self.pool:
            self.codec = EpisodeCodec(config, tokenizer, self.stop_criteria.end_tokens)
            self.pool.ensure_started()

    @cached_property
    def paged(self) -> PagedDecoder:
        return PagedDecoder(
            self.policy, self.token_sampler, self.stop_criteria, self.settings.compile
        )

    def load(self, weights: Weights) -> None:
        if weights.version != self.version:
            self.policy.import_weights(weights.payload)
            self.version = weights.version

    @torch.no_grad()
    def generate(self, request: Request) -> Iterator[Finished]:
        """If the GPU runs out of memory, the unfinished rows start again, fewer at a time."""
        left = set(range(len(request.prompts)))
        while left:
            try:
                for finished in (self._episodes if request.tasks else self._turns)(request, left):
                    left -= finished.responses.keys()
                    yield finished
                return
            except torch.OutOfMemoryError:
                pass  # its traceback holds the tensors, so they are freed only after this block
            self._reduce_memory(len(left))

    def release(self, forget_size: bool = False) -> None:
        """Free the KV cache, for a learner in the same process."""
        if self.backbone.layers:
            self.paged.release(forget_size)

    def close(self) -> None:
        """End the processes of the tools and environments."""
        if self.pool:
            self.pool.close()

    def _turns(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        rows = [row for row in self._rows(request) if row.index in wanted]
        for finished, steps in self._decode(rows, request.temperature):
            yield Finished({row.index: self._response(row) for row in finished}, steps)

    def _episodes(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        assert self.pool and request.tasks
        self.pool.ensure_started()
        config, limit = self.config, self.config.most_tokens(0, self.policy.context)
        paged = self.backbone.packs(limit) and limit <= rope.short_limit(self.policy.model)
        draws = self.pool.settings.max_turns * self.settings.max_new_tokens + 1
        spare = (
            request.cache_bytes // self._position_bytes if self.backbone.replays and paged else 0
        )

        def new_row(index: int, prompt: list[int]) -> Row:
            uniforms = np.random.default_rng(request.seeds[index]).random(draws)
            return Row(index, prompt, prompt, uniforms, spare > 0, 0, multi_turn=True)

        tasks = {index: request.tasks[index] for index in sorted(wanted)}
        new_runner = partial(EpisodeRunner, config, self.codec, self.pool, limit=limit)
        episodes = Episodes(tasks, self.pool, new_runner, new_row, self._last_turn)
        decoding = self._turn_by_turn(episodes, request.temperature)
        if paged:
            group = max(Counter(task.group_seed for task in tasks.values()).values())
            slots = min(self.slots, len(tasks))
            decoding = self.paged.decode_episodes(
                episodes, request.temperature, slots, self.prefill_tokens, group, spare > 0
            )
        try:
            for steps in decoding:
                responses = {}
                for row, episode in episodes.take_finished().items():
                    spare -= len(row.ids) + len(row.prompt) // group if row.keeps_trunk else 0
                    row.keeps_trunk &= spare >= 0
                    responses[row.index] = with_episode(self._response(row), row, episode)
                yield Finished(responses, steps)
        finally:
            if episodes.running:
                self.pool.abandon()

    def _turn_by_turn(self, episodes: Episodes, temperature: float) -> Iterator[int]:
        """For a model whose KV cache cannot carry over: each turn prefills the whole episode."""
        while episodes.pending:
            ready, turns = {row.index: row for row in episodes.poll(idle=True)}, []
            for index, row in ready.items():
                ids, uniforms = row.prompt + row.ids, row.uniforms[len(row.logprobs) :]
                turns.append(Row(index, ids, ids, uniforms, False, row.room))
            for finished, steps in self._decode(turns, temperature):
                for turn in finished:
                    row = ready[turn.index]
                    row.ids += turn.ids
                    row.logprobs += turn.logprobs
                    row.ended = turn.ended
                    episodes.end_turn(row)
                yield steps
            yield 0

    def _decode(self, rows: list[Row], temperature: float) -> Iterator[tuple[list[Row], int]]:
        """With longrope, rows first decode while short. One that grows long is prefilled again."""
        most, short = {row: row.limit for row in rows}, rope.short_limit(self.policy.model)
        for row in rows:
            row.limit = int(np.clip(short + 1 - len(row.prompt), 0, most[row]))
        for _ in range(2):
            if going := [row for row in rows if row.room]:
                packs = self.backbone.packs(max(len(row.prompt) + most[row] for row in going))
                decoder = (
                    self.paged
                    if packs
                    else PaddedDecoder(self.backbone, self.token_sampler, self.stop_criteria)
                )
                for done, steps in decoder.decode(
                    going, temperature, self.slots, self.prefill_tokens
                ):
                    yield [row for row in done if row.ended or row.limit == most[row]], steps
            for row in rows:
                row.limit, row.keeps_trunk = most[row], row.keeps_trunk and not row.ids

    def _reduce_memory(self, rows: int) -> None:
        if (slots := min(self.slots, rows)) == 1 and self.prefill_tokens <= _FEWEST_PREFILL_TOKENS:
            raise RunError(
                "the sampler ran out of GPU memory with one row at a time. Lower "
                "rollout.max_new_tokens or data.max_prompt_tokens, set model.quantization=nf4, or "
                "set rollout.workers=0 so that it shares the learner's weights"
            )
        self.slots = max(slots // 2, 1)
        if self.prefill_tokens > _FEWEST_PREFILL_TOKENS:
            self.prefill_tokens //= 2
        self.release(forget_size=True)
        gc.collect()
        torch.cuda.empty_cache()
        notices.post(
            f"The sampler ran out of GPU memory, and goes on with {self.slots} rows at once; "
            f"rollout.chunk_size={self.slots} would start so"
        )

    def _rows(self, request: Request) -> list[Row]:
        """The first rows keep their trunk output, for as long as full-length ones fit
        `cache_bytes`.
        """
        backbone, most = self.backbone, self.settings.max_new_tokens
        worthwhile = backbone.replays or backbone.seq2seq
        rows, spent = list[Row](), 0
        for index, (prompt, seed) in enumerate(zip(request.prompts, request.seeds, strict=True)):
            shared = bool(rows) and rows[-1].prompt == prompt
            spent += (most + (0 if shared else len(prompt))) * self._position_bytes
            context = [] if backbone.seq2seq else prompt
            uniforms = np.random.default_rng(seed).random(most)
            keeps = worthwhile and spent <= request.cache_bytes
            rows.append(Row(index, prompt, context, uniforms, keeps, most))
        return rows

    def _response(self, row: Row) -> Response:
        trunk = None
        if row.keeps_trunk:
            hidden = torch.cat(row.response_trunk).cpu() if row.response_trunk else None
            trunk, row.response_trunk = TrunkOutput(row.prompt_trunk, hidden, row.encoded), []
        return self._last_turn(row).with_trunk(trunk)

    def _last_turn(self, row: Row) -> Response:
        """Its log-probs are those of all the row's turns."""
        ids, before = row.ids[row.turn_start :], row.context + row.ids[: row.turn_start]
        content = ids[:-1] if ids[-1] in self.stop_criteria.end_tokens else ids
        detokenizer = self.stop_criteria.detokenizer
        # In an episode a stop string may close a call or an action, so it stays in the text.
        decode = detokenizer.after if row.multi_turn else detokenizer.text
        text, raw = decode(before, content), decode(before, content, special=True)
        opened = opens_reasoning(self.policy.base.tokenizer.decode(before[-_TAG_TOKENS:]))
        with_specials = raw if raw != text else None
        return Response(ids, row.logprobs, text, row.ended, None, with_specials, opened)

    @property
    def _position_bytes(self) -> int:
        model = self.policy.model
        return model.config.get_text_config().hidden_size * model.dtype.itemsize
