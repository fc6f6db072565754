"""One served model: how a call to it becomes a row, and the row its deltas and its completion."""

import secrets
import sys
from dataclasses import dataclass, replace

from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.rollout.rows import StopCriteria, last_turn, starts_in_reasoning
from ray_rlhf.rollout.served.batch import ServedRow
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.serving.calls import ApiError, Completion, Delta, ModelCall, TokenLogprob
from ray_rlhf.serving.codec import CallCodec, too_long
from ray_rlhf.serving.deltas import DeltaStream

_COLDEST = 1e-5  # a lower temperature is greedy, since the logits could overflow


@dataclass(frozen=True)
class ServedModel:
    codec: CallCodec
    adapter: int  # its index in the batch
    sampling: SamplingParams  # for whatever a call leaves out
    keeps_stop: bool  # its own stop strings stay in the text, as they may close a call
    context: int  # of a prompt with its response; in a seq2seq model, of each
    context_setting: str  # that sets it, unless the model does
    vocabulary: int  # the tokens that have embeddings

    def row(self, call: ModelCall) -> ServedRow:
        """Raises an `ApiError` if the call cannot be served."""
        prompt = self.codec.prompt(call, self.context, self.context_setting)
        if max(prompt) >= self.vocabulary:
            raise ApiError("The prompt has a token that the model lacks.", param="prompt")
        context = [] if self.codec.encoder.seq2seq else prompt
        most = call.max_tokens or self.context - len(context)
        if len(context) + most > self.context:
            raise too_long(self.context, len(context) + most, self.context_setting)
        codec = self.codec.codec
        return ServedRow(
            index=0,
            prompt=prompt,
            context=context,
            uniforms=Uniforms(call.seed or secrets.randbelow(sys.maxsize)),
            keeps_trunk=False,
            limit=most,
            most=most,
            sampling=self._sampling(call),
            adapter=self.adapter,
            images=call.images,
            top_logprobs=call.logprobs,
            stop_criteria=StopCriteria(codec.end_tokens, codec.detokenizer),
        )

    def _sampling(self, call: ModelCall) -> SamplingParams:
        given = {name: getattr(call, name) for name in ("temperature", "top_k", "top_p")}
        given = {name: value for name, value in given.items() if value is not None}
        own = replace(self.sampling, stop=call.stop or self.sampling.stop, **given)
        temperature = own.temperature if own.temperature >= _COLDEST else 0.0
        top_k = own.top_k if (own.top_k or 0) < self.vocabulary else None
        return replace(own, temperature=temperature, top_k=top_k)


class ServedCall:
    """A call whose row is being sampled."""

    def __init__(self, model: ServedModel, call: ModelCall) -> None:
        self.codec, self.call, self.row = model.codec, call, model.row(call)
        self.cuts = () if model.keeps_stop and not call.stop else self.row.sampling.stop
        self.logprobs: list[TokenLogprob] = []
        self.streamed, self.stream = 0, None
        if call.stream:
            codec, context = self.codec.codec, self.row.context
            opened = starts_in_reasoning(context, codec.detokenizer)
            self.stream = DeltaStream(codec, call, context, self.cuts, opened)

    def delta(self) -> Delta | None:
        """What the row's new tokens add, if it is streamed. Call it only until the row ends."""
        if not self.stream or self.streamed == len(self.row.ids):
            return None
        tokens, self.streamed = self.row.ids[self.streamed :], len(self.row.ids)
        return self.stream.add(tokens, self._more_logprobs())

    def completion(self) -> Completion:
        row = replace(self.row, sampling=replace(self.row.sampling, stop=self.cuts))
        turn = last_turn(row, row.stop_criteria)
        completion = self.codec.completion(replace(self.call, logprobs=None), row.prompt, turn)
        if self.call.logprobs is not None:
            self._more_logprobs()
            completion = replace(completion, logprobs=self.logprobs)
        return self.stream.finish(completion) if self.stream else completion

    def _more_logprobs(self) -> list[TokenLogprob]:
        row, start = self.row, len(self.logprobs)
        detokenizer = self.codec.codec.detokenizer
        spell = detokenizer.token_bytes
        for at, found in enumerate(row.likeliest[start : len(row.ids)], start):
            before = [row.ids[at - 1]] if at else row.context[-1:]
            others = [spell(token, before) for token in found.ids]
            likeliest = tuple(zip(others, found.logprobs, strict=True))
            data, special = spell(row.ids[at], before), row.ids[at] in detokenizer.special_texts
            self.logprobs.append(TokenLogprob(data, found.logprob, likeliest, special))
        return self.logprobs[start:]
