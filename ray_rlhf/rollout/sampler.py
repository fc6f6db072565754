"""The decode loop. Each distinct prompt is read once, and finished rows leave the batch."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError
from ray_rlhf.models.logprobs import in_slices, log_softmax
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.tokenizer import end_tokens
from ray_rlhf.records import Request, Response, TrunkOutput, Weights
from ray_rlhf.rollout.choice import draw, restrict
from ray_rlhf.rollout.decoding import Decoding
from ray_rlhf.rollout.flat_decoding import FlatDecoding
from ray_rlhf.rollout.text import Detokenizer


@dataclass
class _Row:
    """A response as it grows."""

    prompt: list[int]
    context: list[int]  # what its text carries on from
    keeps_trunk: bool
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ended: bool = False
    trunk: list[Tensor] = field(default_factory=list)  # pieces of [positions, width]
    encoded: Tensor | None = None


class Sampler:
    def __init__(self, config: Config, policy: Policy | None = None) -> None:
        self.settings = config.rollout
        self.policy = policy or Policy(config, learning=False)
        self.backbone, tokenizer = self.policy.backbone, self.policy.base.tokenizer
        algorithm = config.algorithm
        self.guidance = algorithm.decode_beta if isinstance(algorithm, ILQLSettings) else 0.0
        self.end_tokens = end_tokens(tokenizer, self.policy.model)
        self.detokenizer = Detokenizer(tokenizer, self.settings.stop)
        self.version: int | None = None

    def sample(self, weights: Weights, request: Request) -> list[Response]:
        if weights.version != self.version:
            self.policy.import_weights(weights.payload)
            self.version = weights.version
        return self.respond(request)

    @torch.no_grad()
    def respond(self, request: Request) -> list[Response]:
        """Under the weights that the policy has now."""
        rows = self._rows(request)
        record = self.backbone.replays and rows[0].keeps_trunk
        with ExitStack() as stack:
            recorded = stack.enter_context(self.backbone.recording()) if record else []
            self._decode(request, rows, recorded)
        return [self._response(row) for row in rows]

    def _decode(self, request: Request, rows: list[_Row], recorded: list[Tensor]) -> None:
        device, limit = self.policy.model.device, self.settings.max_new_tokens
        draws = [np.random.default_rng(seed).random(limit) for seed in request.seeds]
        uniforms = torch.from_numpy(np.stack(draws)).to(device)
        state = self._read_prompts(rows, recorded)
        for position in range(limit):
            tokens, logprobs = self._choose(
                state.hidden, uniforms[:, position], request.temperature
            )
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                self._append(row, token, logprob)
            going = _closing_ranks([row.ended for row in rows])
            if not going or position == limit - 1:
                return
            if len(going) < len(rows):
                rows = [rows[index] for index in going]
                tokens, uniforms = tokens[going], uniforms[going]
                state.select(going)
            state.advance(tokens)
            if recorded:
                for row, piece in zip(rows, recorded.pop(), strict=True):
                    if row.keeps_trunk:
                        row.trunk.append(piece)

    def _choose(
        self, hidden: Tensor, uniforms: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Tokens, and their log-probs before any top-k or top-p, as the learner will see them."""
        logits = self.backbone.logits(hidden)
        if self.guidance and self.policy.q_heads:
            logits = logits + self.guidance * self.policy.q_heads.advantages(hidden)
        parts = [self._pick(some, own, temperature) for some, own in in_slices(logits, uniforms)]
        tokens, logprobs = map(torch.cat, zip(*parts, strict=True))
        return tokens, logprobs

    def _pick(self, logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = log_softmax(logits, temperature or 1.0)
        if temperature == 0:
            tokens = logprobs.argmax(1)
        else:
            weights = restrict(logprobs.exp(), self.settings.top_k, self.settings.top_p)
            tokens = draw(weights, uniforms)
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]

    def _append(self, row: _Row, token: int, logprob: float) -> None:
        if np.isnan(logprob):
            raise RunError("the policy's logits are not finite; lower train.learning_rate")
        row.ids.append(token)
        row.logprobs.append(logprob)
        row.ended = token in self.end_tokens or (
            bool(self.settings.stop) and self.detokenizer.stopped(row.context, row.ids)
        )

    def _rows(self, request: Request) -> list[_Row]:
        """Rows keep their trunk's output, in order, while even full-length ones would fit."""
        model, backbone = self.policy.model, self.backbone
        position_bytes = model.config.get_text_config().hidden_size * model.dtype.itemsize
        worthwhile = backbone.replays or backbone.seq2seq
        rows, spent = [], 0
        for prompt in request.prompts:
            spent += (len(prompt) + self.settings.max_new_tokens) * position_bytes
            context = [] if backbone.seq2seq else prompt
            rows.append(_Row(prompt, context, worthwhile and spent <= request.cache_bytes))
        return rows

    def _read_prompts(self, rows: list[_Row], recorded: list[Tensor]) -> Decoding | FlatDecoding:
        numbers: dict[tuple[int, ...], int] = {}
        sources = [numbers.setdefault(tuple(row.prompt), len(numbers)) for row in rows]
        prompts, limit = [list(prompt) for prompt in numbers], self.settings.max_new_tokens
        start = self.backbone, prompts, torch.tensor(sources, device=self.policy.model.device)
        flat = self.backbone.flattens(max(map(len, prompts)) + limit)
        state = FlatDecoding(*start, limit) if flat else Decoding(*start)
        trunks = state.by_prompt(recorded.pop()) if recorded else None
        for index, row in enumerate(rows):
            if row.keeps_trunk and trunks:
                row.trunk.append(trunks[sources[index]])
            if row.keeps_trunk and state.encoded is not None:
                row.encoded = state.encoded[index, : len(row.prompt)].to("cpu", copy=True)
        return state

    def _response(self, row: _Row) -> Response:
        hidden = torch.cat(row.trunk).cpu() if row.trunk else None
        words = row.ids[:-1] if row.ids[-1] in self.end_tokens else row.ids
        return Response(
            ids=row.ids,
            logprobs=row.logprobs,
            text=self.detokenizer.text(row.context, words),
            ended=row.ended,
            trunk=TrunkOutput(hidden, row.encoded) if row.keeps_trunk else None,
        )


def _closing_ranks(ended: list[bool]) -> list[int]:
    """The rows that go on. The last fill the gaps, so that most keep their place in the cache."""
    going = [index for index, gone in enumerate(ended) if not gone]
    return [going.pop() if ended[index] else index for index in range(len(going))]
