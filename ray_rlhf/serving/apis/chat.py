"""/v1/chat/completions"""

from collections.abc import Iterator

from ray_rlhf.serving.apis import parameters
from ray_rlhf.serving.apis.exchange import ChoicesExchange, Json, arguments_text, logprob_entries
from ray_rlhf.serving.apis.fields import Fields
from ray_rlhf.serving.apis.images import RequestImages
from ray_rlhf.serving.apis.messages import read_messages
from ray_rlhf.serving.calls import Delta, TokenLogprob

_NEUTRAL = parameters.NEUTRAL | {
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "functions": [],
}


class ChatExchange(ChoicesExchange):
    id_prefix, body_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields) -> None:
        n = body.integer("n", 1) or 1
        limits = [body.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
        likeliest = body.integer("top_logprobs", 0, parameters.MOST_LOGPROBS) or 0
        logprobs = body.optional("logprobs", bool)
        if likeliest and not logprobs:
            raise body.invalid("top_logprobs", "needs 'logprobs' to be true")
        effort = parameters.read_reasoning_effort(body, "reasoning_effort")
        messages = read_messages(body, images := RequestImages())
        calls = parameters.read_calls(
            body,
            [messages],
            n,
            images=images.shown_in(messages),
            arguments=parameters.read_template_arguments(body, effort),
            max_tokens=min(filter(None, limits), default=None),
            logprobs=likeliest if logprobs else None,
        )
        super().__init__(calls, n, body.optional("parallel_tool_calls", bool) is not False)
        self.include_usage = parameters.read_include_usage(body)
        parameters.read_verbosity(body)
        body.finish(parameters.INERT, _NEUTRAL)

    def choice(self, index: int) -> Json:
        completion = self.completions[index]
        message = {"role": "assistant", "content": completion.message["content"], "refusal": None}
        if reasoning := completion.message.get("reasoning_content"):
            message["reasoning_content"] = reasoning
        if calls := self._tool_calls(index):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": _logprobs(completion.logprobs),
            "finish_reason": completion.finish_reason,
        }

    def opening_events(self) -> Iterator[str]:
        for index in range(len(self.calls)):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def delta_events(self, index: int, delta: Delta) -> Iterator[str]:
        if any(delta):
            parts = {"reasoning_content": delta.reasoning, "content": delta.content}
            written = {name: text for name, text in parts.items() if text}
            yield self._chunk(index, written, logprobs=_logprobs(delta.logprobs or None))

    def closing_events(self, index: int) -> Iterator[str]:
        for position, call in enumerate(self._tool_calls(index)):
            yield self._chunk(index, {"tool_calls": [{"index": position} | call]})
        yield self._chunk(index, {}, finish_reason=self.completions[index].finish_reason)
        yield from self.last_events()

    def _chunk(
        self,
        index: int,
        delta: Json,
        logprobs: Json | None = None,
        finish_reason: str | None = None,
    ) -> str:
        return self.chunk(
            {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        )

    def _tool_calls(self, index: int) -> list[Json]:
        return [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["function"]["name"], "arguments": arguments_text(call)},
            }
            for call in self.completions[index].message.get("tool_calls", ())
        ]


def _logprobs(tokens: list[TokenLogprob] | None) -> Json | None:
    return None if tokens is None else {"content": logprob_entries(tokens), "refusal": None}
