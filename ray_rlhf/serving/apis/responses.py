"""/v1/responses"""

from collections.abc import Iterator
from itertools import count
from typing import Any

from ray_rlhf.serving.apis import parameters
from ray_rlhf.serving.apis.exchange import (
    Exchange,
    Json,
    arguments_text,
    data_event,
    error_body,
    logprob_entries,
)
from ray_rlhf.serving.apis.fields import Fields
from ray_rlhf.serving.apis.history import History
from ray_rlhf.serving.apis.images import RequestImages
from ray_rlhf.serving.apis.messages import read_input
from ray_rlhf.serving.calls import ApiError, Completion, Delta, TokenLogprob

_LOGPROBS = "message.output_text.logprobs"
_REASONING = "reasoning.encrypted_content"  # asks for reasoning that can be sent back; ours can
_NEUTRAL = parameters.NEUTRAL | {
    "background": False,
    "truncation": "disabled",
    "context_management": [],
}
# What a response repeats of its request, with the defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "temperature": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponsesExchange(Exchange):
    """The output is reasoning, a message and then calls, and a stream has one item open at a time.

    Reasoning that is sampled after the message has begun follows it as another item.
    """

    def __init__(self, body: Fields, history: History, key: str | None) -> None:
        self._echoed = {name: body.left.get(name, default) for name, default in _ECHOED.items()}
        self._history, self._key = history, key
        self._store = body.optional("store", bool) is not False
        previous = body.optional("previous_response_id", str)
        earlier, shown = ([], ()) if previous is None else history.conversation(key, previous)
        self._conversation = earlier + read_input(body, earlier, images := RequestImages(shown))
        instructions = body.optional("instructions", str)
        system = [{"role": "system", "content": instructions}] if instructions else []
        if not system and not self._conversation:
            raise body.invalid("input", "is required", "missing_required_parameter")
        reasoning, text = body.nested("reasoning"), body.nested("text")
        effort = parameters.read_reasoning_effort(reasoning, "effort")
        calls = parameters.read_calls(
            body,
            [system + self._conversation],
            1,
            images=images.shown_in(system + self._conversation),
            arguments=parameters.read_template_arguments(body, effort),
            max_tokens=body.integer("max_output_tokens", 1),
            logprobs=_read_logprobs(body),
        )
        super().__init__(calls, 1, body.optional("parallel_tool_calls", bool) is not False)
        parameters.read_include_usage(body)  # the last event always has it
        parameters.read_verbosity(text)
        reasoning.finish()
        text.finish(neutral={"format": {"type": "text"}})
        body.finish(parameters.INERT, _NEUTRAL)

        self._sequence = count()
        self._output: list[Json] = []  # the items that a stream has closed
        self._open: str | None = None  # the type of the item that it is writing
        self._reasoning: list[str] = []  # that which is in no closed item
        self._logprobs: list[TokenLogprob] = []  # those that wait for the message's next delta

    def complete(self, index: int, completion: Completion) -> None:
        super().complete(index, completion)
        if self._store:
            messages = [*self._conversation, self.completions[0].message]
            self._history.add(self._key, f"resp_{self.id}", messages, self.calls[0].images)

    def body(self) -> Json:
        if reasoning := self.completions[0].message.get("reasoning_content"):
            self._output.append(self._reasoning_item(reasoning))
        if self._has_message():
            self._output.append(self._message_item())
        for call in self.completions[0].message.get("tool_calls", ()):
            self._output.append(self._call_item(call))
        return self._final_response()

    def opening_events(self) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(f"response.{name}", response=self._response("in_progress"))

    def delta_events(self, index: int, delta: Delta) -> Iterator[str]:
        self._logprobs += delta.logprobs
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            if self._open != "message":
                yield from self._write_reasoning(delta.reasoning)
        if delta.content:
            yield from self._write_message(delta.content)

    def closing_events(self, index: int) -> Iterator[str]:
        if self._has_message():
            if self._open != "message" or self._logprobs:
                yield from self._write_message("")
            yield from self._close_text(self._message_item())
            if self._reasoning:
                yield from self._write_reasoning("".join(self._reasoning))
        yield from self._close_reasoning()
        for call in self.completions[0].message.get("tool_calls", ()):
            item = self._call_item(call)
            name, arguments = item["name"], item["arguments"]
            yield self._added(item | {"arguments": ""})
            yield self._item_event("function_call_arguments.delta", delta=arguments)
            yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
            yield self._done(item)
        yield self._event(f"response.{self._status()}", response=self._final_response())

    def error_event(self, error: ApiError) -> str:
        """The official client raises only if the event also has an `error` object."""
        fields = {"code": error.code, "message": error.message, "param": error.param}
        return self._event("error", **fields, **error_body(error))

    def _write_reasoning(self, text: str) -> Iterator[str]:
        if self._open != "reasoning":
            yield from self._open_text(self._reasoning_item(""))
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)

    def _close_reasoning(self) -> Iterator[str]:
        if self._open == "reasoning":
            yield from self._close_text(self._reasoning_item("".join(self._reasoning)))
            self._reasoning.clear()

    def _write_message(self, text: str) -> Iterator[str]:
        yield from self._close_reasoning()
        if self._open != "message":
            yield from self._open_text(self._text_item("", []))
        logprobs, self._logprobs = logprob_entries(self._logprobs), []
        yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open_text(self, item: Json) -> Iterator[str]:
        yield self._added(item | {"content": []})
        yield self._item_event("content_part.added", content_index=0, part=item["content"][0])

    def _close_text(self, item: Json) -> Iterator[str]:
        part = item["content"][0]
        fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._done(item)

    def _added(self, item: Json) -> str:
        self._open, item = item["type"], item | {"status": "in_progress"}
        return self._event("response.output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> str:
        event = self._event("response.output_item.done", output_index=len(self._output), item=item)
        self._open = None
        self._output.append(item)
        return event

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"item_id": self._item_id(str(self._open)), "output_index": len(self._output)}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._sequence)} | fields
        return f"event: {kind}\n{data_event(data)}"

    def _has_message(self) -> bool:
        """Only a turn of calls can do without one, unless it has to hold their log-probs."""
        done = self.completions[0]
        return bool(done.message["content"] or done.logprobs or "tool_calls" not in done.message)

    def _message_item(self) -> Json:
        done = self.completions[0]
        item = self._text_item(done.message["content"], done.logprobs or [])
        return item | {"status": self._status()}

    def _text_item(self, text: str, tokens: list[TokenLogprob]) -> Json:
        logprobs = logprob_entries(tokens)
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return self._item("message", role="assistant", content=[part])

    def _reasoning_item(self, text: str) -> Json:
        part = {"type": "reasoning_text", "text": text}
        return self._item("reasoning", summary=[], content=[part])

    def _call_item(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], arguments_text(call)
        return self._item("function_call", call_id=call["id"], name=name, arguments=arguments)

    def _item(self, kind: str, **fields: Any) -> Json:
        """The output's next item."""
        return {"id": self._item_id(kind), "type": kind, "status": "completed"} | fields

    def _item_id(self, kind: str) -> str:
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[kind]
        return f"{prefix}_{self.id}{len(self._output)}"

    def _status(self) -> str:
        return "incomplete" if self.completions[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": (
                {"reason": "max_output_tokens"} if status == "incomplete" else None
            ),
            "usage": None,
        }

    def _final_response(self) -> Json:
        prompt, completion = self.token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + completion,
        }
        return self._response(self._status()) | {"usage": usage}


def _read_logprobs(body: Fields) -> int | None:
    include = body.optional("include", list) or []
    if not all(name in (_LOGPROBS, _REASONING) for name in include):
        fault = f"can only have {_LOGPROBS} and {_REASONING} on this server"
        raise body.invalid("include", fault, "unsupported_value")
    likeliest = body.integer("top_logprobs", 0, parameters.MOST_LOGPROBS) or 0
    return likeliest if likeliest or _LOGPROBS in include else None
