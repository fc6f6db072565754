"""Reading Python tests without running them: which runner they need, and what else they use.

A file that no solution could pass, or that every solution would, is `Dropped` here, with its row.
"""

import ast
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from ray_rlhf.core.errors import Dropped
from ray_rlhf.rewards.code_usage import FUNCTIONS, Usage, dotted
from ray_rlhf.text.literals import parse_python

_INERT = (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_CHECKS = re.compile(r"(^|\.)(assert\w*|raises|warns|fail)$")
_PYTEST_FIXTURES = {"request", "pytestconfig", "monkeypatch", "subtests", "recwarn", "caplog"}
_PYTEST_FIXTURES |= {"capsys", "capsysbinary", "capfd", "capfdbinary", "capteesys"}
_PYTEST_FIXTURES |= {"tmp_path", "tmp_path_factory", "tmpdir", "tmpdir_factory"}
Runner = Literal["python", "unittest", "pytest"]


class TestFile(NamedTuple):
    """What the harness in the sandbox needs to run one file."""

    runner: Runner
    source: str  # for unittest or pytest
    steps: tuple[tuple[str, str], ...]  # for Python: each test's setup, and the test
    imports: tuple[str, ...]  # statements that must work whatever the solution is
    modules: tuple[tuple[str, str], ...]  # those used without an import: its name, and theirs
    tested: tuple[str, ...]  # built-in names that mean a function of the solution's
    patched: tuple[str, ...]
    states: tuple[str, ...]
    warnings: bool
    logs: bool


@lru_cache(maxsize=64)
def read_files(sources: tuple[str, ...], entry_point: str, isolated: bool) -> tuple[TestFile, ...]:
    trees = [_parse(source, entry_point) for source in sources]
    usages = [Usage(tree) for tree in trees]
    # A solution's `abs` or `sorted` must not replace the one that the tests check it with. But one
    # of MBPP's tasks is to write `sum`, and then the tests use nothing else of the solution's.
    tested = {entry_point}
    if not entry_point and not any(usage.uses_solution for usage in usages):
        tested = {name for usage in usages for name in usage.called}
    files = []
    for tree, usage in zip(trees, usages, strict=True):
        runner = _runner(tree, usage)
        usage.require_packages()
        if isolated:
            usage.require_separable()
        statements = [part for statement in tree.body for part in _adapted(statement)]
        files.append(
            TestFile(
                runner,
                source="" if runner == "python" else _joined(statements),
                steps=_steps(statements) if runner == "python" else (),
                imports=usage.required_imports,
                modules=tuple(usage.implied_modules.items()),
                tested=tuple(tested),
                patched=usage.patched if isolated else (),
                states=usage.states,
                warnings=usage.mentions("warns assertWarns assertWarnsRegex recwarn warnings"),
                logs=usage.mentions("caplog assertLogs assertNoLogs"),
            )
        )
    return tuple(files)


def _parse(source: str, entry_point: str) -> ast.Module:
    try:
        tree = parse_python(source.strip(), "holds code that")
        compile(tree, "<tests>", "exec")
        if entry_point and any(getattr(node, "name", "") == "check" for node in tree.body):
            tree.body += ast.parse(f"check({entry_point})").body
    except (SyntaxError, ValueError) as error:
        raise Dropped(f"is not valid Python ({str(error).partition(' (<')[0]})") from None
    return tree


def _runner(tree: ast.Module, usage: Usage) -> Runner:
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    cases: set[str] = set()
    for node in classes:
        if any(base.endswith("TestCase") or base in cases for base in map(dotted, node.bases)):
            cases.add(node.name)
    plain = [node for node in classes if node.name.startswith("Test") and node.name not in cases]
    collected = [node for node in plain if "__init__" not in _methods(node)]
    # A function that the script calls with arguments is a helper, whatever its name.
    tests = [test for test in _tests(tree) if test.name not in usage.called_with_arguments]
    tests += [test for node in collected for test in _tests(node)]
    has_cases = bool(cases) and any(map(_tests, classes))
    runs = any(not isinstance(node, _INERT) for node in tree.body)
    if not (tests or has_cases or runs) or not _checks(tree):
        raise Dropped("runs no assert, and so would check nothing")
    if tests or (has_cases and usage.mentions("pytest")):
        _require_fixtures(tests, usage)
        return "pytest"
    return "unittest" if has_cases else "python"


def _methods(scope: ast.Module | ast.ClassDef) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef]:
    return {node.name: node for node in scope.body if isinstance(node, FUNCTIONS)}


def _tests(scope: ast.Module | ast.ClassDef) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [node for name, node in _methods(scope).items() if name.startswith("test")]


def _checks(tree: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Assert | ast.Raise)
        or (isinstance(node, ast.Call) and _CHECKS.search(dotted(node.func)))
        for node in ast.walk(tree)
    )


def _require_fixtures(tests: list[ast.FunctionDef | ast.AsyncFunctionDef], usage: Usage) -> None:
    """A parameter's name is in a string if it is parametrised. Some decorators give parameters."""
    functions = [node for node in usage.nodes if isinstance(node, FUNCTIONS)]
    known = _PYTEST_FIXTURES | usage.words_in_strings | {"self", "cls", *usage.imported}
    known |= {node.name for node in functions}
    for node in functions:
        is_fixture = any("fixture" in ast.unparse(mark) for mark in node.decorator_list)
        if is_fixture and isinstance(node, ast.AsyncFunctionDef):
            raise Dropped("has an async fixture, which needs a plugin of pytest")
    if usage.mentions("patch given"):
        return
    for test in tests:
        required = test.args.args[: len(test.args.args) - len(test.args.defaults)]
        if missing := [argument.arg for argument in required if argument.arg not in known]:
            raise Dropped(f"has no fixture '{missing[0]}', which a test asks for")


def _adapted(statement: ast.stmt) -> list[ast.stmt]:
    """What to run in a top-level statement's place."""
    match statement:
        case ast.ImportFrom(module="solution", names=[ast.alias(name="*")]):
            return []  # its names are visible anyway, and this would replace the built-in ones
        case ast.Expr(ast.Call(func)) if dotted(func) in ("unittest.main", "pytest.main"):
            return []
        case ast.ClassDef(name) if _is_record(statement):
            return [statement, *ast.parse(f"__share__({name})").body]
    return [statement]


def _is_record(node: ast.ClassDef) -> bool:
    """Such as the ListNode that a task says is already defined, which the solution may then use."""
    methods = _methods(node)
    is_built = "__init__" in methods or bool(node.decorator_list)
    return is_built and not node.bases and all(name.startswith("__") for name in methods)


def _steps(statements: list[ast.stmt]) -> tuple[tuple[str, str], ...]:
    """A test for each statement that asserts. What follows the last one is part of that test."""
    steps, pending = [], list[ast.stmt]()
    for statement in statements:
        if _checks(statement) and not isinstance(statement, _INERT):
            steps.append((_joined(pending), ast.unparse(statement)))
            pending = []
        else:
            pending.append(statement)
    setup, last = steps.pop() if steps else ("", "")
    return (*steps, (setup, f"{last}\n{_joined(pending)}"))


def _joined(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))
