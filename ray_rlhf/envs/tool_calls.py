"""Reading the tool calls in a turn that the policy wrote."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

Schemas = list[dict[str, Any]]

_DEEPEST = 50
_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_XML_NAME = re.compile(r"\s*(?:<function=([^<>\s]+)>|([\w.-]+)\s*(?=<arg_key>|\Z))")
_XML_ARGUMENT = re.compile(
    r"<parameter=([^<>\s]+)>\n?(.*?)\n?</parameter>"
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)
# gpt-oss's harmony, and Mistral's.
_NAMED = re.compile(
    r"to=functions\.([\w.-]+).*?<\|message\|>(.*)"
    r"|\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*?)(?=\[TOOL_CALLS\]|\Z)",
    re.DOTALL,
)
_LISTED = re.compile(r"\[TOOL_CALLS\]\s*(\[.*)", re.DOTALL)
_BARE = re.compile(r'\A\s*(?:<\|python_tag\|>)?(\{\s*"(?:name|type)".*"parameters".*)', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it cannot be run; the policy is told


def find_calls(text: str, tools: Schemas) -> tuple[str, list[Call]]:
    """The text without its well-formed calls, and all the calls in the common markups."""
    for pattern in (_TAGGED, _NAMED, _LISTED, _BARE):
        if matches := list(pattern.finditer(text)):
            calls = []
            for found in matches:
                calls += (own := list(_read(found, tools)))
                if not any(call.fault for call in own):
                    text = text.replace(found[0], "", 1)
            return text.strip(), calls
    return text, []


def as_call(given: Any) -> Call:
    """From an object with `name` and `arguments`."""
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        return malformed('it should be a JSON object with "name" and "arguments"')
    arguments: Any = given.get("arguments", given.get("parameters")) or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return malformed("its arguments should be a JSON object")
    if not _is_plain(arguments, _DEEPEST):
        return malformed("its arguments are nested too deeply, or hold a number that is not finite")
    return Call(given["name"], arguments)


def malformed(cause: str) -> Call:
    return Call("unknown", {}, f"Error: the tool call is malformed: {cause}")


def _read(found: re.Match[str], tools: Schemas) -> Iterator[Call]:
    *name, body = [part for part in found.groups() if part is not None]
    if found.re is _TAGGED:
        name, body = [], found[1]
        if not found[2]:
            yield malformed("it has no </tool_call>")
            return
        if named := _XML_NAME.match(body):
            yield _from_xml(named[1] or named[2], body, tools)
            return
    try:
        given = json.loads(body, strict=False)  # models write real line breaks in strings
    except (ValueError, RecursionError) as error:
        yield malformed(f"it is not valid JSON ({error})")
        return
    if name:
        given = {"name": name[0], "arguments": given}
    yield from map(as_call, given if given and isinstance(given, list) else [given])


def _from_xml(name: str, body: str, tools: Schemas) -> Call:
    """These markups write every value as text, so only the schema tells "7" from 7."""
    own: Any = next((one["function"] for one in tools if one["function"]["name"] == name), {})
    types, arguments = own.get("parameters", {}).get("properties", {}), {}
    for found in _XML_ARGUMENT.finditer(body):
        key, value = (part for part in found.groups() if part is not None)
        arguments[key] = value
        if "string" not in str(types.get(key, {}).get("type", types.get(key, "string"))):
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
    return as_call({"name": name, "arguments": arguments})


def _is_plain(value: Any, depth: int) -> bool:
    """Whether it can be sent to a worker, and logged as strict JSON."""
    if not isinstance(value, dict | list):
        return not isinstance(value, float) or math.isfinite(value)
    parts = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
