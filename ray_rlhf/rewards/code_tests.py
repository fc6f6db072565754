"""The tests of the `code` reward: reading a row's cell into cases that each pass or fail."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from ray_rlhf.errors import InputError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Case(NamedTuple):
    """Python to run after the solution; or else the solution's input, and what it should print."""

    source: str = ""
    stdin: str = ""
    expected: str = ""


def read_cases(cell: Any, entry_point: str | None = None) -> list[Case]:
    """A missing cell gives an empty list. `entry_point` is HumanEval's column of that name."""
    cell = _parsed(cell) if isinstance(cell, str) and re.match(r"\s*[\[{]", cell) else cell
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return []
    if isinstance(cell, str):
        return [Case(source) for source in _split(cell, entry_point)]
    if isinstance(cell, dict) and cell.keys() >= {"inputs", "outputs"} and not cell.get("fn_name"):
        if len(cell["inputs"]) != len(cell["outputs"]):
            raise InputError("should have as many outputs as inputs")
        pairs = zip(cell["inputs"], cell["outputs"], strict=True)
        cell = [{"input": given, "output": wanted} for given, wanted in pairs]
    if not isinstance(cell, list | tuple):
        raise InputError(f"should be Python tests, or a list of inputs and outputs: {cell!r:.80}")
    return [_listed_case(one, entry_point) for one in cell]


def _parsed(text: str) -> Any:
    """In a CSV file, a list is JSON or Python's repr."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):  # NumPy omits commas, and Python would join the strings
        return ast.literal_eval(re.sub(r"""(?<=['"}])\s*\n\s*(?=['"{])""", ", ", text.strip()))
    return text


def _listed_case(given: Any, entry_point: str | None) -> Case:
    if isinstance(given, str):
        statements = _statements(given)
        calls = _calls(statements, entry_point)
        _require_checks(given, statements, calls)
        return Case("\n".join([_setup(statements) if calls else given, *calls]))
    texts = [given.get(key) for key in ("input", "output")] if isinstance(given, dict) else [None]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InputError(f"should hold Python, or an 'input' and an 'output' text: {given!r:.80}")
    return Case("", *map(str, texts))


def _split(script: str, entry_point: str | None) -> list[str]:
    """A case for each statement that asserts, and for each test function or method."""
    statements = _statements(script)
    calls = _calls(statements, entry_point)
    _require_checks(script, statements, calls)
    if calls:
        return [f"{_setup(statements)}\n{call}" for call in calls]
    cases, earlier = [], list[str]()
    for statement in statements:
        source = ast.unparse(statement)
        if _asserts(statement):
            cases.append("\n".join([*earlier, source]))
            # Later cases may need its side effects, but do not fail with it.
            source = f"try: exec({source!r})\nexcept Exception: pass"
        earlier.append(source)
    return cases or [script.strip()]


def _statements(script: str) -> list[ast.stmt]:
    try:
        return ast.parse(script.strip()).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"is not valid Python: {error}") from None


def _calls(statements: list[ast.stmt], entry_point: str | None) -> list[str]:
    """A call for each test that the script defines in pytest's, unittest's or HumanEval's way."""
    calls = []
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name == "check" and entry_point:
            calls.append(f"check({entry_point})")
        elif _is_test(node):
            calls.append(f"{node.name}()")
        elif isinstance(node, ast.ClassDef):
            unittest = any("TestCase" in ast.unparse(base) for base in node.bases)
            form = "{}({!r}).debug()" if unittest else "{}().{}()"
            calls += [form.format(node.name, one.name) for one in node.body if _is_test(one)]
    return calls


def _is_test(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    if not (isinstance(node, ast.FunctionDef) and node.name.startswith("test")):
        return False
    return all(argument.arg == "self" for argument in node.args.args)


def _setup(statements: list[ast.stmt]) -> str:
    """The script without its `if __name__ == "__main__"`, which would run all the tests."""
    sources = map(ast.unparse, statements)
    return "\n".join(source for source in sources if not source.startswith("if __name__"))


def _asserts(statement: ast.stmt) -> bool:
    found = any(isinstance(node, ast.Assert) for node in ast.walk(statement))
    return found and not isinstance(statement, _DEFINITIONS)


def _require_checks(script: str, statements: list[ast.stmt], calls: list[str]) -> None:
    """Refuse a test that any solution would pass."""
    inert = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign)
    runs = any(not isinstance(one, inert) for one in statements)
    if not ((calls or runs) and re.search(r"assert|\braise", script)):
        raise InputError(f"would check nothing, as it runs no assert: {script!r:.80}")
