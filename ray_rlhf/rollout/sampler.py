"""The built-in sampler."""

import gc
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from ray_rlhf import notices
from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError
from ray_rlhf.models import rope
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.tokenizer import end_tokens
from ray_rlhf.records import Finished, Request, Response, TrunkOutput, Weights
from ray_rlhf.responses import opens_reasoning
from ray_rlhf.rollout.detokenizer import Detokenizer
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
        self.settings = config.rollout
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
                rows = [row for row in self._rows(request) if row.index in left]
                for finished, steps in self._decode(rows, request.temperature):
                    left -= {row.index for row in finished}
                    yield Finished({row.index: self._response(row) for row in finished}, steps)
                return
            except torch.OutOfMemoryError:
                pass  # its traceback holds the tensors, so they are freed only after this block
            self._reduce_memory(len(left))

    def release(self, forget_size: bool = False) -> None:
        """Free the KV cache, for a learner in the same process."""
        if self.backbone.layers:
            self.paged.release(forget_size)

    def _decode(self, rows: list[Row], temperature: float) -> Iterator[tuple[list[Row], int]]:
        """With longrope, rows first decode while short. One that grows long is prefilled again."""
        most, short = self.settings.max_new_tokens, rope.short_limit(self.policy.model)
        for row in rows:
            row.limit = int(np.clip(short + 1 - len(row.prompt), 0, most))
        for _ in range(2):
            if going := [row for row in rows if row.room]:
                packs = self.backbone.packs(max(len(row.prompt) for row in going) + most)
                decoder = (
                    self.paged
                    if packs
                    else PaddedDecoder(self.backbone, self.token_sampler, self.stop_criteria)
                )
                for done, steps in decoder.decode(
                    going, temperature, self.slots, self.prefill_tokens
                ):
                    yield [row for row in done if row.ended or row.limit == most], steps
            for row in rows:
                row.limit, row.keeps_trunk = most, row.keeps_trunk and not row.ids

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
        model, backbone, most = self.policy.model, self.backbone, self.settings.max_new_tokens
        position_bytes = model.config.get_text_config().hidden_size * model.dtype.itemsize
        worthwhile = backbone.replays or backbone.seq2seq
        rows, spent = list[Row](), 0
        for index, (prompt, seed) in enumerate(zip(request.prompts, request.seeds, strict=True)):
            shared = bool(rows) and rows[-1].prompt == prompt
            spent += (most + (0 if shared else len(prompt))) * position_bytes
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
        content = row.ids[:-1] if row.ids[-1] in self.stop_criteria.end_tokens else row.ids
        decode = self.stop_criteria.detokenizer.text
        text, raw = decode(row.context, content), decode(row.context, content, special=True)
        opened = opens_reasoning(self.policy.base.tokenizer.decode(row.context[-_TAG_TOKENS:]))
        with_specials = raw if raw != text else None
        return Response(row.ids, row.logprobs, text, row.ended, trunk, with_specials, opened)
