"""Parsing JSON and Python within the input limits. Text is measured before values are built."""

import ast
import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from ray_rlhf.core.input_limits import NESTING, PYTHON_TOKENS, VALUES, check_structure

_DECODER = json.JSONDecoder()
_IN_DOUBLE_QUOTES = r'"(?:[^"\\]++|\\.)*+"?'
_JSON_MARK = re.compile(rf'(?:[^"\[\]{{}},]++|{_IN_DOUBLE_QUOTES})*+(.?)', re.DOTALL)
_PYTHON_TOKEN = re.compile(rf"""{_IN_DOUBLE_QUOTES}|'(?:[^'\\]++|\\.)*+'?|\w+|\S""", re.DOTALL)


def parse_json(text: str, what: object) -> Any:
    """As `json.loads`. The caller still has to check the result's nesting."""
    _count_values(text, what)
    try:
        return json.loads(text)
    except RecursionError:
        raise NESTING.error(what) from None


def first_json(text: str, what: object) -> tuple[Any, int]:
    """The value that the text starts with, and where it ends."""
    _count_values(text, what)
    try:
        return _DECODER.raw_decode(text)
    except RecursionError:
        raise NESTING.error(what) from None


def parse_python(source: str, what: object, mode: str = "exec") -> Any:
    """As `ast.parse`, which takes hundreds of bytes for each token."""
    if len(source) > PYTHON_TOKENS.most:
        tokens = islice(_PYTHON_TOKEN.finditer(source), PYTHON_TOKENS.most + 1)
        PYTHON_TOKENS.check(sum(1 for _ in tokens), what)
    try:
        return ast.parse(source, mode=mode)
    except (RecursionError, MemoryError):  # the parser's own stack is full
        raise NESTING.error(what) from None
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise NESTING.error(what) from None
        raise


def read_literal(text: str, what: object, python: str | None = None) -> Any:
    """The value that a cell spells as JSON or as Python's repr, or else the text itself.

    `python` is the text to try as a repr, if it needs mending for that.
    """
    value = text
    try:
        value = parse_json(text, what)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(parse_python((python or text).strip(), what, "eval"))
    check_structure(value, what)
    return value


def _count_values(text: str, what: object) -> None:
    """Each value within the text's first follows a comma or an opening bracket."""
    if len(text) <= VALUES.most or sum(map(text.count, ",[{")) <= VALUES.most:
        return
    depth = values = 0
    for found in _JSON_MARK.finditer(text):
        if (mark := found[1]) in "]}":
            depth -= 1
        else:
            values += 1
            depth += mark != ","
        if depth <= 0:
            return
        if values > VALUES.most:
            raise VALUES.error(what)
