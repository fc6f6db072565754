"""The tests' process: it starts the solution's process, runs the tests, and reports on each.

The solution's process is forked before the tests are read, so they are never in its memory. It has
neither the file of tests nor the pipe for reports, and may not inspect this process.
"""

import builtins
import ctypes
import marshal
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from json import dumps
from time import monotonic
from types import ModuleType
from typing import IO, Any

from ray_rlhf.rewards.code_harness.bridge import Bridge
from ray_rlhf.rewards.code_harness.runners import run_pytest, run_script, run_unittest
from ray_rlhf.rewards.code_harness.surroundings import (
    forward_logs,
    forward_warnings,
    log_here,
    warn_here,
)

_PR_SET_DUMPABLE = 4


def main(given: int, reports: int) -> None:
    sys.set_int_max_str_digits(0)
    requests, replies = os.pipe(), os.pipe()
    if not (child := os.fork()):
        for descriptor in (given, reports, requests[1], replies[0]):
            os.close(descriptor)
        _serve(Bridge(os.fdopen(requests[0], "rb"), os.fdopen(replies[1], "wb"), guarded=False))
    os.close(requests[0])
    os.close(replies[1])
    bridge = Bridge(os.fdopen(replies[0], "rb"), os.fdopen(requests[1], "wb"), guarded=True)
    with os.fdopen(given, "rb") as file:
        job = marshal.loads(file.read())
    guarded = job["isolated"] and sys.platform == "linux"  # no code of the solution's has run yet
    if guarded and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("the tests' process cannot be closed to inspection")
    Tester(job, bridge, os.fdopen(reports, "wb")).run()
    os.kill(child, 9)
    os._exit(0)


def _serve(bridge: Bridge) -> None:
    try:
        bridge.surroundings.accepts_patches = True
        bridge.send("returned", load_solution)
        bridge.serve()
    finally:
        os._exit(0)


def load_solution(source: str, warn: Any = None, log: Any = None) -> ModuleType:
    if warn:
        forward_warnings(warn)
    if log:
        forward_logs(log)
    module = sys.modules["solution"] = ModuleType("solution")
    exec(compile(source, "<solution>", "exec"), vars(module))
    return module


class Names(dict[str, Any]):
    """The tests' `__builtins__`: where a name is looked up if they do not define it."""

    def __init__(self, solution: Any, file: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if "__" in name})
        self.solution, self.tested, self.modules = solution, file["tested"], dict(file["modules"])

    def __missing__(self, name: str) -> Any:
        if name in self.modules:
            return __import__(self.modules[name])
        if name in self.tested or name not in vars(builtins):
            with suppress(AttributeError):
                return getattr(self.solution, name)
        return vars(builtins)[name]


class Tester:
    """Reports are lines of JSON: a file's index, an outcome, and the tests that have it."""

    def __init__(self, job: dict[str, Any], bridge: Bridge, reports: IO[bytes]) -> None:
        self.job, self.bridge, self.reports = job, bridge, reports
        self.index = 0
        self.listed: set[str] = set()  # the file's tests, which its runner lists before it starts
        self.last_verdict, self.failing_seconds = monotonic(), 0.0

    def run(self) -> None:
        _, load_remotely = self.bridge.receive()
        try:
            for file in self.job["files"]:
                self._prepare(file)
        except Exception as error:  # no code of the solution's has run, so it cannot cause this
            return self.record("unusable", f"{type(error).__name__}: {error}")
        self.last_verdict = monotonic()
        for index, file in enumerate(self.job["files"]):
            self.index, self.listed = index, set()
            self.record("started")  # the time limit runs from each report
            with suppress(BaseException):  # the tests that did not run stay failed
                self._run_file(file, load_remotely)

    def record(self, outcome: str, *tests: str) -> None:
        outcome = "failed" if self.bridge.gone else outcome
        self._report(outcome, *tests)
        if not self.listed.issuperset(tests):
            return self.listed.update(tests)
        began, self.last_verdict = self.last_verdict, monotonic()
        if outcome != "passed":
            self.failing_seconds += self.last_verdict - began
        if self.failing_seconds > self.job["failing_seconds"]:
            self._report("too slow")
            os._exit(0)

    def _report(self, outcome: str, *tests: str) -> None:
        self.reports.write(dumps([self.index, outcome, tests]).encode() + b"\n")
        self.reports.flush()

    def _prepare(self, file: dict[str, Any]) -> None:
        if file["runner"] != "python":
            __import__(file["runner"])
        for statement in file["imports"]:
            exec(statement, {})
        if self.job["isolated"]:
            self.bridge.surroundings.watch((), ["sys.stdin", "sys.stdout", "sys.stderr"])
            self.bridge.surroundings.watch((), file["patched"])

    def _run_file(self, file: dict[str, Any], load_remotely: Callable[..., Any]) -> None:
        if self.job["isolated"]:
            self.bridge.surroundings.watch(file["states"], ())
            warn = warn_here if file["warnings"] else None
            log = log_here if file["logs"] else None
            solution = sys.modules["solution"] = load_remotely(self.job["solution"], warn, log)
        else:
            solution = load_solution(self.job["solution"])
        name = "__main__" if file["runner"] == "python" else "test_solution"
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__builtins__=Names(solution, file), __file__=f"/tmp/{name}.py")
        vars(module)["__share__"] = lambda kind: setattr(solution, kind.__name__, kind)

        def load() -> ModuleType:
            exec(file["source"], vars(module))
            return module

        if file["runner"] == "python":
            run_script(module, file["steps"], self.record)
        elif file["runner"] == "pytest":
            run_pytest(load, self.record)
        else:
            try:
                load()
            except sys.modules["unittest"].SkipTest:
                self.record("skipped", "")
            else:
                run_unittest(module, self.record)
