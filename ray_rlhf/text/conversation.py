"""The normal form of a conversation, and reading other tools' messages into it.

A message has a `role` (system, developer, user, assistant or tool) and text as its `content`. An
assistant's may also have reasoning, `tool_calls` in OpenAI's form with parsed `arguments`, and a
loss flag. Other keys pass through to the chat template. An image is a mark in the content, as
`image_marks.py` describes.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.input_limits import check_structure
from ray_rlhf.core.records import Messages
from ray_rlhf.text.image_marks import mark
from ray_rlhf.text.literals import parse_json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LOSS_FLAGS = ("weight", "loss", "loss_weight", "train", "training")
_CALL = "call"  # a role of some formats, which becomes an assistant's `tool_calls`
_MEDIA = re.compile(r"(input_)?(image|video|audio)(s|_url)?")  # a part's type, or a key
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes")  # where such a part has its image
# From what an image part holds, or None if it only marks a place, to the text that stands for it.
ImageReader = Callable[[Any], str]
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}


class Malformed(ValueError):
    """A message cannot be read. The caller adds where it is."""


def normalize_with_images(given: Iterable[Any]) -> tuple[Messages, Images]:
    """For an endpoint: OpenAI's or Anthropic's messages, whose images must be given as data.

    A prompt's ids are then `processor.ids(template.render(messages, ...), images)`, once any text
    that spells `processor.marker` is escaped. Raises `Malformed`, or `InputError` for an image.
    """
    images: list[Image] = []

    def read(url: Any) -> str:
        images.append(Image.from_data_url(str(url), f"image {len(images) + 1}"))
        return mark(images[-1])

    return normalize(given, read), tuple(images)


def normalize(given: Iterable[Any], read_image: ImageReader | None = None) -> Messages:
    """Without `read_image`, images are refused."""
    messages: Messages = []
    for one in given:
        message = _message(one, read_image)
        if message["role"] == _CALL:
            message |= {"role": "assistant", "content": "", **_written_calls(message["content"])}
            if messages and messages[-1]["role"] == "assistant":  # one turn, in several messages
                earlier = messages.pop()
                message["tool_calls"][:0] = earlier.get("tool_calls", ())
                message = earlier | message | {"content": earlier["content"] + message["content"]}
        messages.append(message)
    return messages


def tool_schemas(given: Any, what: str) -> list[dict[str, Any]] | None:
    """In OpenAI's form, or None if this is not a list of schemas."""
    if not isinstance(given, list):
        return None
    tools = [_parsed(tool, what) for tool in given]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools):
        return None
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def is_supervised(turn: dict[str, Any]) -> bool:
    """Whether the turn is in the loss. A loss flag that is false or 0 makes it only context."""
    flags = (turn[key] for key in LOSS_FLAGS if key in turn)
    return turn["role"] == "assistant" and not any(_is_off(flag) for flag in flags)


def has_partial_weight(turn: dict[str, Any]) -> bool:
    weights = (turn[key] for key in LOSS_FLAGS if key in turn)
    return any(isinstance(weight, int | float) and weight not in (0, 1) for weight in weights)


def reasoning_and_answer(turn: dict[str, Any]) -> tuple[str, str]:
    """The reasoning is in a key of its own, or inside `<think>` tags in the content."""
    before, closed, after = turn["content"].rpartition("</think>")
    own = next((turn[key] for key in REASONING_KEYS if turn.get(key)), "")
    inline = before.strip().removeprefix("<think>") if closed else ""
    return str(own or inline).strip(), after.strip()


def called_tools(turn: dict[str, Any]) -> list[str]:
    return [call["function"]["name"] for call in turn.get("tool_calls", ())]


def without_nulls(node: Any) -> Any:
    """Parquet gives each row the keys of all rows, with nulls for those that it did not have."""
    if isinstance(node, dict):
        return {key: without_nulls(value) for key, value in node.items() if value is not None}
    return [without_nulls(value) for value in node] if isinstance(node, list) else node


def _is_off(flag: Any) -> bool:
    return flag == 0 or (isinstance(flag, str) and flag.strip().lower() in ("false", "0", "0.0"))


def _message(given: Any, read_image: ImageReader | None) -> dict[str, Any]:
    fields = given if isinstance(given, dict) else {}
    message = {key: value for key, value in fields.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    calls = _listed(_parsed(message.pop("tool_calls", None) or message.pop("function_call", [])))
    silent = calls or message.keys() & REASONING_KEYS
    content = message.pop("content", message.pop("value", "" if silent else None))
    _refuse_media(message)
    if isinstance(content, list):
        if ROLES.get(str(role).lower()) in ("assistant", _CALL) and any(
            map(is_image_part, content)
        ):
            raise Malformed("an assistant's message holds an image, but a model writes only text")
        content, reasoning, more = _parts(content, read_image)
        message |= {"reasoning_content": reasoning} if reasoning else {}
        calls = [*calls, *more]
    if isinstance(role, str) and ROLES.get(role.lower()) in ("tool", _CALL):
        content = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    if not isinstance(role, str) or not isinstance(content, str):
        raise Malformed(
            "a message should have text under 'role' and 'content', or 'from' and 'value', "
            f"not {given!r:.80}"
        )
    if role.lower() not in ROLES:
        raise Malformed(f"the role {role!r:.80} is unknown; expected one of {', '.join(ROLES)}")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return {"role": ROLES[role.lower()], "content": content} | message


def _parts(parts: list[Any], read_image: ImageReader | None) -> tuple[str | None, str, list[Any]]:
    """The text, reasoning and tool calls of a list of content parts. No text if one is unknown."""
    text, reasoning, calls = "", "", []
    for part in parts:
        if read_image and is_image_part(part):
            text += read_image(_held_image(part))
            continue
        if isinstance(part, dict):
            _refuse_media(part)
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        values = (part.get(key) for key in ("text", "value", kind)) if kind else ()
        value = next((value for value in values if value is not None), None)
        if kind in ("tool_call", "function_call") and value is not None:
            calls += _listed(_parsed(value))
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            reasoning += value
        elif kind in ("text", "input_text", "output_text") and isinstance(value, str):
            text += value
        else:
            return None, "", []
    return text, reasoning, calls


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _IMAGE_PARTS if part.get("type") else part.get("image") is not None


def _held_image(part: dict[str, Any]) -> Any:
    source = part["source"] if isinstance(part.get("source"), dict) else part  # Anthropic's
    if data := source.get("data") or source.get("base64"):
        return data if str(data).startswith("data:") else f"data:;base64,{data}"
    values = (source.get(key) for key in _IMAGE_KEYS)
    held = next((one for one in values if one is not None and not _is_blank(one)), None)
    return held["url"] if isinstance(held, dict) and held.get("url") else held


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | list | dict | None) and not value


def _refuse_media(fields: dict[str, Any]) -> None:
    """`fields` are a message's, or one of its content parts'."""
    blank = (key for key, value in fields.items() if _is_blank(value))
    for name in (fields.get("type"), *fields.keys() - blank):
        if found := _MEDIA.fullmatch(str(name)):
            if found[2] == "image":
                raise Malformed(f"a message holds image content under '{name}', which is not read")
            raise Malformed(
                f"a message holds {found[2]} content, but only text and images are read"
            )


def _written_calls(text: str) -> dict[str, Any]:
    """The calls in a message of the role `function_call`, and any reasoning before them."""
    reasoning, answer = reasoning_and_answer({"content": text})
    calls = {"tool_calls": [_tool_call(call) for call in _listed(_parsed(answer))]}
    return calls | {"reasoning_content": reasoning} if reasoning else calls


def _tool_call(given: Any) -> dict[str, Any]:
    call = dict(given) if isinstance(given, dict) else {}
    outer = {key: call.pop(key) for key in ("id", "type") if call.get(key) is not None}
    function = _parsed(call.get("function") or call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed(f"a tool call should have a 'name' and 'arguments', not {given!r:.80}")
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise Malformed(f"a tool call's arguments should be a JSON object, not {arguments!r:.80}")
    function = {"name": function["name"], "arguments": arguments}
    return outer | {"type": "function", "function": function}


def _parsed(value: Any, what: str = "a tool call") -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = parse_json(value, what)
            check_structure(value, what)
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
