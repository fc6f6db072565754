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
from ray_rlhf.envs.pool import WorkerPool
from ray_rlhf.errors import RunError
from ray_rlhf.models import rope
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.tokenizer import end_tokens
from ray_rlhf.records import Finished, Request, Response, TrunkOutput, Weights
from ray_rlhf.rollout.detokenizer import Detokenizer
from ray_rlhf.rollout.episodes import EpisodeSource, with_episode
from ray_rlhf.rollout.padded_decoder import PaddedDecoder
from ray_rlhf.rollout.paged_decoder import PagedDecoder
from ray_rlhf.rollout.responses import last_turn
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.token_sampling import TokenSampler

_FEWEST_PREFILL_TOKENS = 256


class NativeSampler:
    """A `Request` of prompts goes in, and responses with log-probs and text come out."""

    def __init__(self, config: Config, policy: Policy | None = None) -> None:
        """Sample from `policy` if one is given, and otherwise load one."""
        self.config, self.settings = config, config.rollout
        pool = WorkerPool(config.env, config.sandbox) if config.env else None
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
        self.episodes = pool and EpisodeSource(
            config, pool, self.stop_criteria, self.policy.context
        )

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
        if self.episodes:
            self.episodes.pool.close()

    def _turns(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        rows = [row for row in self._rows(request) if row.index in wanted]
        for finished, steps in self._decode(rows, request.temperature):
            yield Finished({row.index: self._response(row) for row in finished}, steps)

    def _episodes(self, request: Request, wanted: set[int]) -> Iterator[Finished]:
        assert self.episodes and request.tasks
        limit, temperature = self.episodes.limit, request.temperature
        paged = self.backbone.packs(limit) and limit <= rope.short_limit(self.policy.model)
        spare = (
            request.cache_bytes // self._position_bytes if self.backbone.replays and paged else 0
        )
        group = max(Counter(request.tasks[index].group_seed for index in wanted).values())
        with self.episodes.start(request, wanted, keeps_trunk=lambda: spare > 0) as episodes:
            decoding = episodes.turn_by_turn(partial(self._decode, temperature=temperature))
            if paged:
                slots = min(self.slots, len(wanted))
                decoding = self.paged.decode_episodes(
                    episodes, temperature, slots, self.prefill_tokens, group, spare > 0
                )
            for steps in decoding:
                responses = {}
                for row, episode in episodes.take_finished().items():
                    spare -= len(row.ids) + len(row.prompt) // group if row.keeps_trunk else 0
                    row.keeps_trunk &= spare >= 0
                    responses[row.index] = with_episode(self._response(row), row, episode)
                yield Finished(responses, steps)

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
        return last_turn(row, self.stop_criteria).with_trunk(trunk)

    @property
    def _position_bytes(self) -> int:
        model = self.policy.model
        return model.config.get_text_config().hidden_size * model.dtype.itemsize
