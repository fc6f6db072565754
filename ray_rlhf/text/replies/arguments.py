"""The values of a call's arguments."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from ray_rlhf.core.input_limits import NESTING

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = r"""\\[\\'"nrtxuU]"""
# What `repr` writes for JSON's values. Nothing else is given to Python's parser.
_PYTHON_LITERAL = re.compile(
    rf"""(?:[\s\[\]{{}},:\d.e+-]|True|False|None"""
    rf"""|'(?:[^'\\]|{_ESCAPE})*+'|"(?:[^"\\]|{_ESCAPE})*+")++"""
)
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def typed(text: str, key: str, parameters: Any) -> Any:
    """An XML markup writes every value as text, so only the tool's schema tells "7" from 7.

    Where the schema allows both, or there is none, whatever spells a literal is that literal.
    """
    schema = _field(_field(parameters, "properties", dict), key, dict)
    choices = [schema, *_field(schema, "anyOf", list), *_field(schema, "oneOf", list)]
    if any(text in _field(choice, "enum", list) for choice in choices):
        return text
    types = {
        str(name)
        for choice in choices
        for name in _field(choice, "type", list) or [_field(choice, "type", str)]
    }
    if schema.get("nullable") or key not in _field(parameters, "required", list):
        types.add("null")
    value = _literal(text)
    if type(value) not in _JSON_TYPES or (
        "string" in types and not types & _JSON_TYPES[type(value)]
    ):
        return text
    return value if is_plain(value) else text


def is_plain(value: Any, depth: int = NESTING.most) -> bool:
    """Whether it can be sent to a worker, and logged as strict JSON in UTF-8."""
    if isinstance(value, dict):
        keys = all(isinstance(key, str) and is_plain(key) for key in value)
        return keys and is_plain(list(value.values()), depth)
    if isinstance(value, list):
        return depth > 0 and all(is_plain(part, depth - 1) for part in value)
    if isinstance(value, str):
        return not _SURROGATE.search(value)
    return math.isfinite(value) if isinstance(value, float) else type(value) in _JSON_TYPES


def _literal(text: str) -> Any:
    """Some templates write JSON, and some Python's `None`, `True` and `['a']`."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if _PYTHON_LITERAL.fullmatch(text):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
    return text


def _field(schema: Any, name: str, kind: type) -> Any:
    """A row's schemas may hold anything, so a field of another kind counts as empty."""
    value = schema.get(name) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()
