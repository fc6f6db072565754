"""A response's reasoning, content and tool calls, read in one pass from left to right.

A well-formed call is stepped over whole, so markup within its arguments stays text.
"""

import json
import re
from typing import Any, NamedTuple

from ray_rlhf.core.records import Response
from ray_rlhf.text.replies.tool_calls import CALL_OPENER, Call, CallReader, Found, Schemas

OPENING_TAGS = "<think>", "[THINK]", "<|channel>thought", "<|START_THINKING|>"
CLOSING_TAGS = "</think>", "[/THINK]", "<channel|>", "<|END_THINKING|>"
MESSAGE = "<|message|>"  # ends a header in harmony, the format of gpt-oss
MESSAGE_ENDS = "<|end|>", "<|eom|>", "<|call|>", "<|return|>"
_OPENS = re.compile("|".join(map(re.escape, OPENING_TAGS)))
_MARKUP = re.compile(
    "|".join([*map(re.escape, (*OPENING_TAGS, *CLOSING_TAGS, MESSAGE)), CALL_OPENER])
)
_MESSAGE_END = re.compile("|".join([*map(re.escape, MESSAGE_ENDS), r"\Z"]))
_RECIPIENT = re.compile(r"\bto=([\w.-]+)")
_SPECIAL = re.compile(r"<\|[^<>\s]+\|>")


class Reply(NamedTuple):
    reasoning: str
    content: str  # a malformed call stays in it
    calls: list[Call]

    @property
    def message(self) -> dict[str, Any]:
        """`reasoning_content` and `tool_calls` are there only if the reply has them."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := [call.written for call in self.calls if not call.fault]:
            message["tool_calls"] = calls
        return message


def parse_reply(response: Response, tools: Schemas) -> Reply:
    """A call within the reasoning does not count. `tools` give the arguments' types."""
    return _parse(response, tools)[0]


def split_reasoning(response: Response) -> tuple[str, str]:
    """The reasoning, and the answer with any calls as text. Unclosed reasoning has no answer."""
    reply, answer = _parse(response, [])
    return reply.reasoning, answer


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt ends with the tag that opens reasoning."""
    return prompt.rstrip().endswith(OPENING_TAGS)


def turn_text(message: dict[str, Any]) -> str:
    """A message for people to read, with a line for each of its calls."""
    lines = [message["content"]]
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        lines.append(f"{call['function']['name']}({arguments})")
    return "\n".join(filter(None, lines))


def recipient_of(header: str) -> str:
    """Whom a message in harmony is for: `self` for reasoning, `user`, or a tool."""
    header = header.rpartition("<|start|>")[2]
    recipient = named[1] if (named := _RECIPIENT.search(header)) else "user"
    return "self" if recipient == "user" and "analysis" in header else recipient


def _parse(response: Response, tools: Schemas) -> tuple[Reply, str]:
    """The reply, and its answer. Reasoning runs up to the last tag that closes it."""
    raw = response.raw_text
    reader = CallReader(raw, tools)
    thinking, reasoning_end, answer_start = response.starts_in_reasoning, 0, 0
    found = [] if thinking else reader.bare(0)
    at = found[-1].end if found else 0
    while markup := _MARKUP.search(raw, at):
        tag, at = markup[0], markup.end()
        if tag in CLOSING_TAGS:
            thinking, (reasoning_end, answer_start) = False, markup.span()
            found = reader.bare(at)
        elif thinking:
            continue
        elif tag in OPENING_TAGS:
            thinking = not answer_start  # an answer may mention the tag
        elif tag != MESSAGE:
            found += reader.marked(markup.start())
        elif not answer_start and not found:
            return _parse_channels(raw, reader)
        at = max(at, found[-1].end) if found else at

    if thinking:
        return Reply(_OPENS.sub("", raw).strip(), "", []), ""
    answer = _without_specials(raw[answer_start:]) if answer_start else response.text
    content = answer
    if well_formed := [part for part in found if part.end > part.start]:
        starts = [answer_start, *(part.end for part in well_formed)]
        ends = [*(part.start for part in well_formed), len(raw)]
        pieces = (raw[start:end] for start, end in zip(starts, ends, strict=True))
        content = _without_specials("".join(pieces))
    return Reply(_OPENS.sub("", raw[:reasoning_end]).strip(), content, _calls(found)), answer


def _parse_channels(raw: str, reader: CallReader) -> tuple[Reply, str]:
    """A series of messages, each with a header that names its channel or its recipient."""
    reasoning, content, found, at = [], [], list[Found](), 0
    while (header_end := raw.find(MESSAGE, at)) >= 0:
        header, start = raw[at:header_end], header_end + len(MESSAGE)
        recipient = recipient_of(header)
        if recipient.startswith("functions."):
            found += reader.named(recipient.removeprefix("functions."), start)
        end = _MESSAGE_END.search(raw, max(start, found[-1].end) if found else start)
        assert end
        if recipient == "self":
            reasoning.append(raw[start : end.start()])
        elif recipient == "user":
            content.append(raw[start : end.start()])
        at = end.end()
    answer = "\n".join(content)
    return Reply("\n".join(reasoning), answer, _calls(found)), answer


def _calls(found: list[Found]) -> list[Call]:
    return [call for part in found for call in part.calls]


def _without_specials(text: str) -> str:
    return _SPECIAL.sub("", text).strip()
