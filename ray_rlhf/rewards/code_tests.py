"""The tests of the `code` reward: reading a row's cell into test files and runs on an input."""

import re
from typing import Any, NamedTuple

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import NESTING
from ray_rlhf.rewards.code_files import TestFile, read_files
from ray_rlhf.text.literals import read_literal


class ProgramRun(NamedTuple):
    """A program's standard input, and what it should print."""

    stdin: str
    expected: str


class Tests(NamedTuple):
    files: tuple[TestFile, ...] = ()
    runs: tuple[ProgramRun, ...] = ()
    listed: bool = True  # whether each file counts as one test, or each test in the only file


def read_tests(cell: Any, entry_point: Any = None, isolated: bool = True) -> Tests | None:
    """None for a missing cell. `entry_point` is HumanEval's column of that name."""
    cell = _parsed(cell) if isinstance(cell, str) and re.match(r"\s*[\[{]", cell) else cell
    entry_point = entry_point.strip() if isinstance(entry_point, str) else ""
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return None
    if isinstance(cell, str):
        return Tests(_files((cell,), entry_point, isolated), listed=False)
    if isinstance(cell, dict) and cell.keys() >= {"inputs", "outputs"} and not cell.get("fn_name"):
        if len(cell["inputs"]) != len(cell["outputs"]):
            raise InputError("should have as many outputs as inputs")
        pairs = zip(cell["inputs"], cell["outputs"], strict=True)
        cell = [{"input": given, "output": wanted} for given, wanted in pairs]
    if not isinstance(cell, list | tuple):
        raise InputError(f"should be Python tests, or a list of inputs and outputs: {cell!r:.80}")
    sources = tuple(entry for entry in cell if isinstance(entry, str))
    runs = tuple(_run(entry) for entry in cell if not isinstance(entry, str))
    return Tests(_files(sources, entry_point, isolated), runs) if cell else None


def _files(sources: tuple[str, ...], entry_point: str, isolated: bool) -> tuple[TestFile, ...]:
    try:
        return read_files(sources, entry_point, isolated)
    except RecursionError:  # in walking an expression such as a sum of a thousand terms
        raise NESTING.error("holds code that") from None


def _parsed(text: str) -> Any:
    """In a CSV file, a list is JSON or Python's repr."""
    # NumPy omits commas, and Python would join the strings.
    return read_literal(
        text, "holds a list that", re.sub(r"""(?<=['"}])\s*\n\s*(?=['"{])""", ", ", text)
    )


def _run(given: Any) -> ProgramRun:
    texts = [given.get(key) for key in ("input", "output")] if isinstance(given, dict) else [None]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InputError(f"should hold Python, or an 'input' and an 'output' text: {given!r:.80}")
    return ProgramRun(*map(str, texts))
