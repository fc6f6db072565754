"""/v1/completions"""

from codecs import getincrementaldecoder
from collections.abc import Iterator
from typing import Any

from ray_rlhf.serving.apis import parameters
from ray_rlhf.serving.apis.exchange import ChoicesExchange, Json, finite, token_text
from ray_rlhf.serving.apis.fields import Fields
from ray_rlhf.serving.calls import Delta, TokenLogprob


class CompletionsExchange(ChoicesExchange):
    id_prefix, body_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Fields) -> None:
        n = body.integer("n", 1) or 1
        calls = parameters.read_calls(
            body,
            _prompts(body),
            n,
            max_tokens=body.integer("max_tokens", 1),
            logprobs=body.integer("logprobs", 0, parameters.MOST_LOGPROBS),
        )
        super().__init__(calls, n)
        self.include_usage = parameters.read_include_usage(body)
        self._characters = [0] * len(calls)  # the finished ones in each choice's text
        # A character's bytes may be spread over several tokens.
        self._decoders = [getincrementaldecoder("utf-8")(errors="replace") for _ in calls]
        body.finish(
            parameters.INERT, parameters.NEUTRAL | {"best_of": n, "echo": False, "suffix": ""}
        )

    def choice(self, index: int) -> Json:
        done = self.completions[index]
        return self._choice(index, done.message["content"], done.logprobs, done.finish_reason)

    def opening_events(self) -> Iterator[str]:
        yield from ()

    def delta_events(self, index: int, delta: Delta) -> Iterator[str]:
        if any(delta):
            yield self.chunk(self._choice(index, delta.content, delta.logprobs or None, None))

    def closing_events(self, index: int) -> Iterator[str]:
        yield self.chunk(self._choice(index, "", None, self.completions[index].finish_reason))
        yield from self.last_events()

    def _choice(
        self, index: int, text: str, tokens: list[TokenLogprob] | None, finish_reason: str | None
    ) -> Json:
        logprobs = None if tokens is None else self._logprobs(index, tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, index: int, tokens: list[TokenLogprob]) -> Json:
        offsets, likeliest = [], []
        for token in tokens:
            offsets.append(self._advance(index, b"" if token.special else token.data))
            pairs = (*token.likeliest, (token.data, token.logprob))  # with the sampled one
            likeliest.append({token_text(data): finite(logprob) for data, logprob in pairs})
        return {
            "tokens": [token_text(token.data) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }

    def _advance(self, index: int, data: bytes) -> int:
        """Add a token's bytes to a choice's text. Returns the character in which they start."""
        decoder, whole = self._decoders[index], self._characters[index]
        unfinished, _ = decoder.getstate()
        self._characters[index] += len(decoder.decode(data))
        return whole + len(token_text(unfinished + data[:1])[:-1])


def _prompts(body: Fields) -> list[str | tuple[int, ...]]:
    given = body.required("prompt", str, list)
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise body.invalid("prompt", "must be text or token ids, or an array of either")
    return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and {int}.issuperset(map(type, value))
