"""Rendering conversations in their normal form through a run's chat template."""

import json
import re
from datetime import datetime
from functools import cache, cached_property
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Messages, Span
from ray_rlhf.text import chat
from ray_rlhf.text.conversation import REASONING_KEYS, called_tools, reasoning_and_answer
from ray_rlhf.text.image_marks import with_parts

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatTemplate:
    """Messages and a row's template arguments go in, and text comes out.

    Templates disagree on the key for reasoning, and on whether a call's arguments are an object or
    JSON text. Each is given the form that it reads. For an image, the text has the processor's
    marker, which `Processor.expanded` then replaces.
    """

    def __init__(self, tokenizer: hf.PreTrainedTokenizerBase, settings: DataSettings) -> None:
        self.tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        self.arguments, self.date = settings.chat_template_kwargs, settings.template_date
        self.has_generation_tags = bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.source))
        self.reasoning_keys = [
            key for key in REASONING_KEYS if re.search(rf"\.{key}\b|['\"]{key}['\"]", self.source)
        ]

    @cached_property
    def markup(self) -> chat.Markup:
        return chat.markup(self.tokenizer, **self.arguments)

    def render(self, turns: Messages, **arguments: Any) -> str:
        return self.render_with_tags(turns, False, **arguments)[0]

    def render_with_tags(
        self, turns: Messages, tags: bool, **arguments: Any
    ) -> tuple[str, list[Span]]:
        """The text and, with `tags`, the characters within each `{% generation %}` block."""
        arguments = self.arguments | arguments
        if self.date:
            source = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
            arguments["chat_template"] = _with_date(source, self.date)
        turns = [self._with_reasoning_key(turn) if len(turn) > 2 else turn for turn in turns]
        turns = list(map(with_parts, turns))
        calls = [
            call["function"]["arguments"] for turn in turns for call in turn.get("tool_calls", ())
        ]
        try:
            text, spans = chat.render_with_tags(self.tokenizer, turns, tags, **arguments)
            given = list(filter(None, calls))  # a template may hide the early ones, or the last
            if not any(repr(turn) in text for turn in given[:1] + given[-1:]):
                return text, spans
        except InputError:
            if not calls:
                raise
        return chat.render_with_tags(self.tokenizer, _with_json_arguments(turns), tags, **arguments)

    def omissions(self, turns: Messages, arguments: dict[str, Any]) -> tuple[bool, bool]:
        """Whether the template leaves out the tools' schemas, and whether it leaves out a call."""
        tools = [tool["function"].get("name", "") for tool in arguments.get("tools", ())]
        called = {name for turn in turns for name in called_tools(turn)}
        text = self.render(turns, **arguments) if tools or called else ""
        unread = bool(tools) and "tools" not in self.source
        return unread or any(name not in text for name in tools), any(n not in text for n in called)

    def _with_reasoning_key(self, turn: dict[str, Any]) -> dict[str, Any]:
        given = [key for key in REASONING_KEYS if turn.get(key)]
        if not given or not self.reasoning_keys or set(given) & set(self.reasoning_keys):
            return turn
        if turn["content"] and "tool_calls" in turn:  # gpt-oss refuses all three in one turn
            return turn
        return turn | {self.reasoning_keys[0]: turn[given[0]]}


def with_reasoning_apart(turn: dict[str, Any]) -> dict[str, Any]:
    """The turn with any `<think>` block moved out of its content."""
    if turn["role"] != "assistant" or "</think>" not in turn["content"]:
        return turn
    reasoning, answer = reasoning_and_answer(turn)
    return turn | {"content": answer, "reasoning_content": reasoning}


@cache
def _with_date(source: str, date: str) -> str:
    """The template with the date's text in place of each call that asks for today's."""
    written = datetime.fromisoformat(date).strftime
    return _TODAY.sub(lambda call: json.dumps(written(call[2]), ensure_ascii=False), source)


def _with_json_arguments(turns: Messages) -> Messages:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(as_text, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]
