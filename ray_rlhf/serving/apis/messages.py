"""From Chat's messages and Responses' items to the normal form of `text/conversation.py`.

Text is kept exactly as it was sent, since training recognises a reply that comes back by it.
"""

import re
from typing import Any

from ray_rlhf.core.records import Messages
from ray_rlhf.serving.apis.fields import Fields, read_json
from ray_rlhf.serving.apis.images import IMAGE_PARTS, RequestImages

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
# Clients send back a reply's bookkeeping with it, and what they have parsed from it.
_INERT = frozenset(
    {
        "annotations",
        "cache_control",
        "id",
        "index",
        "logprobs",
        "parsed",
        "parsed_arguments",
        "phase",
        "prompt_cache_breakpoint",
        "status",
    }
)
# The items of one turn: reasoning (r), the assistant's message (m), and calls (c). Reasoning
# after a message belongs to it unless another message follows. Any other item (x) stands alone.
_TURN = re.compile(r"x|(?=[rmc])r*+(?:m(?:r(?!r*+m))?)?c*+")


def read_messages(body: Fields, images: RequestImages) -> Messages:
    """The `messages` of Chat Completions."""
    messages: Messages = []
    names: dict[str, str] = {}
    for given in body.each("messages"):
        role = given.one_of("role", (*_ROLES, "tool"))
        name = given.optional("name", str)
        if role == "tool":
            message = _result(given, "tool_call_id", "content", names)
        elif role == "assistant":
            reasoning = [given.optional(key, str) for key in ("reasoning_content", "reasoning")]
            calls = [_chat_call(call, names) for call in given.each("tool_calls")]
            content = _text(given, "content") if "content" in given.left else ""
            message = _assistant(content, reasoning[0] or reasoning[1], calls)
        else:
            message = _plain(role, given, images)
        given.finish(_INERT, {"refusal": ""})
        messages.append(message | {"name": name} if name and role != "tool" else message)
    if not messages:
        raise body.invalid("messages", "must have a message")
    return messages


def read_input(body: Fields, earlier: Messages, images: RequestImages) -> Messages:
    """The `input` of Responses. Its results may answer calls in the `earlier` messages."""
    if isinstance(body.left.get("input"), str):
        return [{"role": "user", "content": body.required("input", str)}]
    names = {
        call["id"]: call["function"]["name"]
        for message in earlier
        for call in message.get("tool_calls", ())
    }
    items = [_item(item, names, images) for item in body.each("input")]
    messages = []
    for turn in _TURN.finditer("".join(kind for kind, _ in items)):
        parts: dict[str, list[Any]] = {kind: [] for kind in "xrmc"}
        for kind, value in items[turn.start() : turn.end()]:
            parts[kind].append(value)
        messages += parts["x"] or [_assistant("".join(parts["m"]), "".join(parts["r"]), parts["c"])]
    return messages


def _item(item: Fields, names: dict[str, str], images: RequestImages) -> tuple[str, Any]:
    """The item's letter in `_TURN`, and its value."""
    value: Any
    match item.one_of("type", _ITEMS, "message"):
        case "reasoning":
            summary = _parts(item, "summary", ("summary_text",))
            kind, value = "r", _parts(item, "content", ("reasoning_text",)) or summary
        case "function_call":
            kind, value = "c", _call(item.required("call_id", str), item, names)
        case "function_call_output":
            item.optional("name", str)
            kind, value = "x", _result(item, "call_id", "output", names)
        case _ if (role := item.one_of("role", _ROLES)) == "assistant":
            kind, value = "m", _text(item, "content")
        case _:
            kind, value = "x", _plain(role, item, images)
    item.finish(_INERT)
    return kind, value


def _plain(role: str, given: Fields, images: RequestImages) -> dict[str, Any]:
    content = _text(given, "content", images)
    return {"role": "system" if role == "developer" else role, "content": content}


def _assistant(content: str, reasoning: str | None, calls: list[Any]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _chat_call(given: Fields, names: dict[str, str]) -> dict[str, Any]:
    given.one_of("type", ("function",), "function")
    function = given.nested("function")
    call = _call(given.required("id", str), function, names)
    function.finish(_INERT)
    given.finish(_INERT)
    return call


def _call(call_id: str, function: Fields, names: dict[str, str]) -> dict[str, Any]:
    """Adds the function's name to `names`, for the result that will answer this call."""
    name = names[call_id] = function.required("name", str)
    arguments = function.optional("arguments", str, dict) or {}
    if isinstance(arguments, str):
        try:
            arguments = read_json(arguments, allow_nan=True)  # the model may have written one
        except ValueError as error:
            raise function.invalid("arguments", f"is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise function.invalid("arguments", "must be a JSON object")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(given: Fields, id_key: str, text_key: str, names: dict[str, str]) -> dict[str, Any]:
    call_id = given.required(id_key, str)
    if call_id not in names:
        raise given.invalid(id_key, "is not the id of an earlier tool call")
    text = _text(given, text_key)
    return {"role": "tool", "name": names[call_id], "tool_call_id": call_id, "content": text}


def _text(given: Fields, name: str, images: RequestImages | None = None) -> str:
    """With `images`, it may have images too, and each becomes a mark in the text."""
    if isinstance(given.left.get(name), list):
        return _parts(given, name, _TEXT_PARTS, images)
    return given.required(name, str, list)


def _parts(
    given: Fields, name: str, kinds: tuple[str, ...], images: RequestImages | None = None
) -> str:
    texts = []
    for part in given.each(name):
        kind = part.one_of("type", (*kinds, *IMAGE_PARTS) if images else kinds)
        if images and kind in IMAGE_PARTS:
            texts.append(images.read(part))
        else:
            texts.append(part.required("text", str))
        part.finish(_INERT)
    return "".join(texts)
