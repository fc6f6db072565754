"""Tool calls in the markups that the common chat templates write."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ray_rlhf.core.input_limits import NESTING
from ray_rlhf.text.replies.arguments import is_plain, typed

Schemas = list[dict[str, Any]]
CALL_OPENERS = "<tool_call>", "[TOOL_CALLS]"
CALL_OPENER = "|".join(map(re.escape, CALL_OPENERS))

# Reading a malformed call may take all of the text, so this limit keeps the time linear.
_MOST_FAULTS = 16
_JSON = json.JSONDecoder(strict=False)  # models write real line breaks in strings
_SPACE = re.compile(r"\s*")
_TAGGED = re.compile("<tool_call>")
_TAGGED_END = re.compile(r"\s*</tool_call>")
_MISTRAL = re.compile(r"\[TOOL_CALLS\](?:([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]|\s*(?=\[))")
_LLAMA = re.compile(r'\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")')
_LLAMA_END = re.compile(r"(?:\s|<\|\w+\|>)*+\Z")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it cannot be run; the policy is told

    @property
    def written(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Found(NamedTuple):
    """Calls, and the text that they take up. A malformed one takes up none."""

    calls: list[Call]
    start: int
    end: int


class _Malformed(Exception):
    pass


class _Xml:
    """A markup that writes each argument between tags, with nothing escaped.

    So a value's closing tag counts only before the next argument or the call's end, and not within
    a whole call that the value quotes.
    """

    def __init__(self, opening: str, key: str, value_end: str, closing: str) -> None:
        self.opening = re.compile(opening)
        following = rf"\s*(?:{key}|{closing})"
        self.first = re.compile(following)
        quoted = opening.replace("(?P<name>", "(?:") + key.replace("(?P<key>", r"(?:")
        self.next = re.compile(rf"{value_end}{following}|(?P<quoted>{quoted})")


_XML_MARKUPS = (
    _Xml(  # Qwen's and Nemotron's
        r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>\s*",
        r"<parameter=(?P<key>[^<>\n]+)>\n?",
        r"\n?</parameter>",
        r"</function>\s*</tool_call>",
    ),
    _Xml(  # GLM's
        r"<tool_call>\s*(?P<name>[\w.-]+)\s*(?=<arg_key>|</tool_call>)",
        r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>",
        "</arg_value>",
        "</tool_call>",
    ),
)


class CallReader:
    """Reads calls at given places in one text. Each method finds one `Found`, or none."""

    def __init__(self, text: str, tools: Schemas) -> None:
        self.text, self.faults = text, 0
        self.parameters = {
            str(function.get("name")): function.get("parameters")
            for tool in tools
            if isinstance(function := tool.get("function"), dict)
        }
        self.last_parameters_key = text.rfind('"parameters"')

    def marked(self, start: int) -> list[Found]:
        """At a match of `CALL_OPENER`."""
        for markup in _XML_MARKUPS:
            if opening := markup.opening.match(self.text, start):
                return self._attempt(start, self._xml, markup, opening)
        if opening := _TAGGED.match(self.text, start):
            return self._attempt(start, self._tagged_json, opening.end())
        if opening := _MISTRAL.match(self.text, start):
            return self._attempt(start, self._json, opening.end(), opening[1])
        return []

    def bare(self, start: int) -> list[Found]:
        """Llama's call has no tags. It is the whole answer, which begins here."""
        if start < self.last_parameters_key and (opening := _LLAMA.match(self.text, start)):
            return self._attempt(start, self._bare_json, opening.end())
        return []

    def named(self, name: str, start: int) -> list[Found]:
        """At the JSON arguments of a call whose name came before."""
        return self._attempt(start, self._json, start, name)

    def _attempt(
        self, start: int, read: Callable[..., tuple[list[Any], int]], *where: Any
    ) -> list[Found]:
        if self.faults >= _MOST_FAULTS:
            return []
        try:
            objects, end = read(*where)
            calls = list(map(as_call, objects))
        except _Malformed as cause:
            calls, end = [malformed(str(cause))], start
        if faulty := [call for call in calls if call.fault]:
            self.faults += 1
            return [Found(faulty[:1], start, start)]
        return [Found(calls, start, end)]

    def _json(self, start: int, name: str | None = None) -> tuple[list[Any], int]:
        """A call or a list of calls or, given the name, a call's arguments."""
        space = _SPACE.match(self.text, start)
        assert space
        try:
            value, end = _JSON.raw_decode(self.text, space.end())
        except json.JSONDecodeError as error:
            place = f"character {error.pos - space.end() + 1}"
            raise _Malformed(f"it is not valid JSON ({error.msg}: {place})") from None
        except RecursionError:
            raise _Malformed(f"it is over {NESTING}") from None
        except ValueError:
            raise _Malformed("it has too long a number") from None
        if name:
            return [{"name": name, "arguments": value}], end
        return value if value and isinstance(value, list) else [value], end

    def _tagged_json(self, start: int) -> tuple[list[Any], int]:
        try:
            objects, end = self._json(start)
        except _Malformed:
            if self.text.find("</tool_call>", start) >= 0:
                raise
        else:
            if closing := _TAGGED_END.match(self.text, end):
                return objects, closing.end()
        raise _Malformed("it has no </tool_call> after its JSON")

    def _bare_json(self, start: int) -> tuple[list[Any], int]:
        objects, end = self._json(start)
        if "parameters" not in objects[0] or not _LLAMA_END.match(self.text, end):
            raise _Malformed('it should be one JSON object with "name" and "parameters"')
        return objects, end

    def _xml(self, markup: _Xml, opening: re.Match[str]) -> tuple[list[Any], int]:
        if not (last := markup.first.match(self.text, opening.end())):
            raise _Malformed("its name should be followed by an argument, or by its closing tags")
        name, arguments, depth = opening["name"], {}, 0
        tags = markup.next.finditer(self.text, last.end())
        while last["key"]:
            if not (tag := next(tags, None)):
                raise _Malformed("it lacks a closing tag, or </tool_call>")
            if tag["quoted"]:
                depth += 1
            elif not depth:
                value = self.text[last.end() : tag.start()]
                arguments[last["key"]] = typed(value, last["key"], self.parameters.get(name))
                last = tag
            elif not tag["key"]:
                depth -= 1
        return [{"name": name, "arguments": arguments}], last.end()


def as_call(given: Any) -> Call:
    """From an object with `name` and `arguments`."""
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        return malformed('it should be a JSON object with "name" and "arguments"')
    arguments: Any = given.get("arguments", given.get("parameters")) or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return malformed("its arguments should be a JSON object")
    if not is_plain({given["name"]: arguments}):
        return malformed(
            f"its arguments are over {NESTING}, or hold a number that is not finite or half of a "
            "surrogate pair"
        )
    return Call(given["name"], arguments)


def malformed(cause: str) -> Call:
    return Call("unknown", {}, f"Error: the tool call is malformed: {cause}")
