"""A sampled response as an assistant's message, with its reasoning and tool calls apart."""

import json
import re
from contextlib import suppress
from typing import Any

from ray_rlhf.records import Response

_THINKING = re.compile(
    r"\A(?P<reasoning>.*)(?:</think>|\[/THINK\]|<channel\|>|<\|END_THINKING\|>)", re.DOTALL
)
_OPENS_THINKING = re.compile(r"<think>|\[THINK\]|<\|channel>thought|<\|START_THINKING\|>")
_HARMONY = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|\Z)", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_SPECIAL = re.compile(r"<\|[^<>\s]+\|>")


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt ends with the tag that opens reasoning."""
    return any(not prompt[found.end() :].strip() for found in _OPENS_THINKING.finditer(prompt))


def split_reasoning(response: Response) -> tuple[str, str]:
    """The reasoning and the answer. There is no answer if the reasoning was never closed."""
    raw = response.raw_text
    if "<|message|>" in raw:  # harmony, the format of gpt-oss
        parts = _HARMONY.findall(raw)
        reasoning = "".join(text for header, text in parts if "analysis" in header)
        return reasoning, "".join(text for header, text in parts if "final" in header)
    if (split := _split(response)) is None:
        return "", response.text
    return _OPENS_THINKING.sub("", split[0]).strip(), _SPECIAL.sub("", split[1]).strip()


def without_reasoning(response: Response) -> str:
    """The text after any reasoning, with its special tokens."""
    split = _split(response)
    return split[1] if split else response.raw_text


def _split(response: Response) -> tuple[str, str] | None:
    """The raw text before and after the end of its reasoning, or None if it has none."""
    raw = response.raw_text
    if found := _THINKING.match(raw):
        return found["reasoning"], raw[found.end() :]
    return (raw, "") if response.starts_in_reasoning or _OPENS_THINKING.search(raw) else None


def turn_text(message: dict[str, Any]) -> str:
    """A message for people to read, with a line for each of its calls."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    lines = [f"{one['name']}({json.dumps(one['arguments'], ensure_ascii=False)})" for one in calls]
    return "\n".join(filter(None, [message["content"], *lines]))


def parse_message(response: Response) -> dict[str, Any]:
    """`reasoning_content` and `tool_calls` are there only if the response has them."""
    if response.episode:
        return [one for one in response.episode.messages if one["role"] == "assistant"][-1]
    reasoning, content = split_reasoning(response)
    calls = []
    for header, text in _HARMONY.findall(response.raw_text):
        if name := re.search(r"to=functions\.([\w.-]+)", header):
            with suppress(ValueError):
                calls.append({"name": name[1], "arguments": json.loads(text)})
    for found in _TOOL_CALL.finditer(response.raw_text):
        with suppress(ValueError, KeyError, TypeError):  # a malformed call stays in the content
            call = json.loads(found[1])
            calls.append({"name": call["name"], "arguments": call.get("arguments", {})})
            content = content.replace(found[0], "").replace(found[1], "").strip()
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message
