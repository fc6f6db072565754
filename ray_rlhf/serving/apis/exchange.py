"""A request and its reply, whichever API was used, and the parts of replies that they share."""

import hashlib
import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_rlhf.serving.calls import ApiError, Completion, Delta, ModelCall, TokenLogprob

Json = dict[str, Any]

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates accept no other
_IMPOSSIBLE = -9999.0  # OpenAI's log-prob for a token that cannot be drawn; JSON has no infinity


class Exchange(ABC):
    """Holds the calls of one request, and turns their results into a body or a stream's events.

    The calls for a prompt are adjacent, and there are `n` of them.
    """

    def __init__(self, calls: list[ModelCall], n: int, parallel_calls: bool = True) -> None:
        self.calls, self.n, self.parallel_calls = calls, n, parallel_calls
        self.model, self.streamed = calls[0].model, calls[0].stream
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self.completions: dict[int, Completion] = {}
        self._sent = [(0, 0, 0)] * len(calls)  # the length of each part of the deltas so far

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self.calls)

    def complete(self, index: int, completion: Completion) -> None:
        """Keep the result as the client will see it, with an id for each tool call."""
        if calls := completion.message.get("tool_calls"):
            turn = json.dumps([self.calls[index].prompt, completion.message]).encode()
            digest = hashlib.sha256(turn).digest()
            shown = [
                call | {"id": _call_id(digest, position)}
                for position, call in enumerate(calls if self.parallel_calls else calls[:1])
            ]
            completion = replace(completion, message=completion.message | {"tool_calls": shown})
        self.completions[index] = completion

    def events(self, index: int, event: Delta | Completion) -> Iterator[str]:
        """The stream's next events. A completion brings whatever the deltas have left out."""
        reasoning, content, logprobs = self._sent[index]
        if isinstance(event, Delta):
            self._sent[index] = (
                reasoning + len(event.reasoning),
                content + len(event.content),
                logprobs + len(event.logprobs),
            )
            yield from self.delta_events(index, event)
            return
        self.complete(index, event)
        rest = Delta(
            event.message.get("reasoning_content", "")[reasoning:],
            event.message["content"][content:],
            (event.logprobs or [])[logprobs:],
        )
        yield from self.delta_events(index, rest)
        yield from self.closing_events(index)

    def token_counts(self) -> tuple[int, int]:
        """Those of the prompts, each counted once, and those of the completions."""
        firsts = range(0, len(self.calls), self.n)
        return (
            sum(self.completions[index].prompt_tokens for index in firsts),
            sum(completion.completion_tokens for completion in self.completions.values()),
        )

    @abstractmethod
    def body(self) -> Json:
        """The whole reply, once the exchange has finished."""

    @abstractmethod
    def opening_events(self) -> Iterator[str]: ...

    @abstractmethod
    def delta_events(self, index: int, delta: Delta) -> Iterator[str]:
        """The delta may be empty."""

    @abstractmethod
    def closing_events(self, index: int) -> Iterator[str]:
        """Those that end this call, and the stream if it was the last."""

    def error_event(self, error: ApiError) -> str:
        return data_event(error_body(error))


class ChoicesExchange(Exchange):
    """Chat Completions and Completions, whose replies and chunks are lists of choices."""

    id_prefix: str
    body_object: str
    chunk_object: str
    include_usage: bool

    @abstractmethod
    def choice(self, index: int) -> Json: ...

    def body(self) -> Json:
        choices = [self.choice(index) for index in range(len(self.calls))]
        return self._envelope(self.body_object) | {"choices": choices, "usage": self._usage()}

    def chunk(self, choice: Json) -> str:
        usage = {"usage": None} if self.include_usage else {}
        return data_event(self._envelope(self.chunk_object) | {"choices": [choice]} | usage)

    def last_events(self) -> Iterator[str]:
        if not self.finished:
            return
        if self.include_usage:
            usage = {"choices": [], "usage": self._usage()}
            yield data_event(self._envelope(self.chunk_object) | usage)
        yield "data: [DONE]\n\n"

    def _envelope(self, kind: str) -> Json:
        identity = self.id_prefix + self.id
        return {"id": identity, "object": kind, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        prompt, completion = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def data_event(data: Json) -> str:
    """The JSON is ASCII, so that no client takes a character of the text for a line's end."""
    return f"data: {json.dumps(data)}\n\n"


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def arguments_text(call: Json) -> str:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate stays escaped


def finite(logprob: float) -> float:
    return float(logprob) if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def token_text(data: bytes) -> str:
    return data.decode(errors="replace")


def logprob_entries(tokens: list[TokenLogprob]) -> list[Json]:
    def entry(data: bytes, logprob: float) -> Json:
        return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}

    return [
        entry(token.data, token.logprob)
        | {"top_logprobs": [entry(*other) for other in token.likeliest]}
        for token in tokens
    ]


def _call_id(turn_digest: bytes, position: int) -> str:
    digest = hashlib.sha256(turn_digest + str(position).encode()).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:_ID_LENGTH])
