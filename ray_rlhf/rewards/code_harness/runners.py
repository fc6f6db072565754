"""Running a test file with Python, unittest or pytest, and recording each test's outcome.

Every test is recorded as failed before any runs, so ending the process early gains nothing.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

_WORST_FIRST = ("failed", "skipped", "expected failure", "passed")


class Record(Protocol):
    def __call__(self, outcome: str, *tests: str) -> None: ...


def run_script(module: ModuleType, steps: Sequence[tuple[str, str]], record: Record) -> None:
    """Each step is statements that later steps depend on, and then those of one test."""
    record("failed", *map(str, range(len(steps))))
    for index, (setup, test) in enumerate(steps):
        exec(setup, vars(module))
        try:
            exec(test, vars(module))
        except BaseException:
            record("failed", str(index))
        else:
            record("passed", str(index))


def run_unittest(module: ModuleType, record: Record) -> None:
    import unittest

    def flattened(suite: Any) -> Iterator[str]:
        for test in suite:
            yield from flattened(test) if isinstance(test, unittest.TestSuite) else [test.id()]

    class Result(unittest.TestResult):
        def stopTest(self, test: unittest.TestCase) -> None:
            super().stopTest(test)
            record(_worst(outcomes), test.id())
            outcomes.clear()

        def note(self, outcome: str, test: Any) -> None:
            if isinstance(test, unittest.TestCase):
                outcomes.append(outcome)
            else:  # as "setUpClass (module.Class)", which stands for all of its tests
                scope = test.id().partition("(")[2].rstrip(")")
                record(outcome, *(name for name in names if name.startswith(f"{scope}.")))

        def addSuccess(self, test: Any) -> None:
            self.note("passed", test)

        def addError(self, test: Any, err: Any = None) -> None:
            self.note("failed", test)

        addFailure = addUnexpectedSuccess = addError

        def addSkip(self, test: Any, reason: str) -> None:
            self.note("skipped", test)

        def addExpectedFailure(self, test: Any, err: Any) -> None:
            self.note("expected failure", test)

        def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
            if err:
                self.note("failed", test)

    suite = unittest.defaultTestLoader.loadTestsFromModule(module)
    names, outcomes = list(flattened(suite)), list[str]()
    record("failed", *names)
    suite.run(Result())


def run_pytest(load: Callable[[], ModuleType], record: Record) -> None:
    """pytest reads no file of tests or settings, since the solution could have written it."""
    import inspect
    from pathlib import Path

    import pytest

    class LoadedModule(pytest.Module):
        def _getobj(self) -> ModuleType:
            return load()

    class Plugin:
        def pytest_collection(self, session: pytest.Session) -> bool:
            module = LoadedModule.from_parent(session, path=Path("/test_solution.py"))
            items = list(session.genitems(module))
            session.items, session.testscollected = items, len(items)
            record("failed", *(item.nodeid for item in items))
            return True

        def pytest_collectreport(self, report: pytest.CollectReport) -> None:
            if not report.passed:
                record(report.outcome, "")

        def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
            if inspect.iscoroutinefunction(test := pyfuncitem.obj):
                pyfuncitem.obj = lambda **given: __import__("asyncio").run(test(**given))

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            expected = hasattr(report, "wasxfail") and "xfail" in report.keywords
            outcomes.append(
                "expected failure" if expected and not report.failed else report.outcome
            )

        def pytest_runtest_logfinish(self, nodeid: str) -> None:
            record(_worst(outcomes), nodeid)
            outcomes.clear()

    outcomes: list[str] = []
    options = ["-c", os.devnull, "--rootdir=/", "--noconftest", "--disable-plugin-autoload"]
    options += ["--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary", "-qq"]
    unused = "cacheprovider debugging doctest faulthandler junitxml pastebin stepwise"
    unused += " unraisableexception threadexception"
    pytest.main([*options, *(f"-pno:{name}" for name in unused.split())], [Plugin()])


def _worst(outcomes: list[str]) -> str:
    return min(outcomes, key=_WORST_FIRST.index, default="failed")
