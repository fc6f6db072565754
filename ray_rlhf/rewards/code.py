"""The share of a row's tests that the response's Python passes, in the sandbox."""

import json
import marshal
import re
import textwrap
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from statistics import fmean

from ray_rlhf.config.rewards import CodeReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError, RewardError
from ray_rlhf.core.records import Failed, Sample
from ray_rlhf.envs.sandbox.runner import CORES, Outcome, Sandbox
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.code_tests import ProgramRun, Tests, read_tests
from ray_rlhf.rewards.deadline import map_in_threads
from ray_rlhf.text.replies import split_reasoning

# In the middle of a line, only a fence that says Python opens a block.
_FENCED = re.compile(
    r"(?:^[ \t]*```[ \t]*|```(?=(?i:py)\w*[ \t]*\n(?!```)))(\w*+)[^\n]*\n(.*?)(?:```|\Z)",
    re.DOTALL | re.MULTILINE,
)
_HARNESS = [
    f"ray_rlhf.rewards.code_harness.{name}"
    for name in ("values", "proxies", "codec", "surroundings", "bridge", "runners", "tester")
]
ENDLESS = Failed("the program did not end")
_LIMITS = {
    "timeout": ENDLESS,
    "too much output": Failed("the program printed too much"),
    "too much memory": Failed("the program took too much memory (sandbox.memory_gb)"),
    "too many processes": Failed("the program started too many processes (sandbox.processes)"),
}
# A loop may also end in an error just before each test's time is up, as when it fills the memory.
# So a response's failed tests share the time of this many.
_FAILING_TESTS = 3
# A solution that has every name and raises nothing. What is skipped even then is not its doing.
_STAND_IN = """
from unittest.mock import MagicMock
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""
Verdicts = list[bool] | Failed  # whether each test that counts has passed
Outcomes = list[dict[str, str]]  # for each file, each test's outcome


class Code:
    def __init__(self, settings: CodeReward, config: Config) -> None:
        self.settings, self.sandbox = settings, Sandbox(config.sandbox)
        self.failing_seconds = _FAILING_TESTS * config.sandbox.seconds
        self._with_stand_in = lru_cache(256)(lambda tests: self._outcomes(_STAND_IN, tests)[1])

    @staticmethod
    def check(settings: CodeReward, config: Config, columns: Collection[str]) -> None:
        """On a cluster only the scorer's node needs bubblewrap, so the scorer checks for that."""
        if settings.column not in columns:
            raise InputError(
                f"the reward '{settings.id}' reads its tests from the column '{settings.column}', "
                "which the data lacks; set its `column`"
            )

    def __call__(self, batch: Batch) -> list[float | Failed | None]:
        rows = [self._jobs(sample) for sample in batch.samples]
        failed: dict[tuple[str, Tests], Failed] = {}
        failing_seconds: dict[tuple[str, Tests], list[float]] = {}

        def run(job: tuple[str, Tests, ProgramRun | None]) -> Verdicts:
            """Once a sample has reached a limit, its other tests need not wait for that too."""
            solution, tests, given = job
            if (solution, tests) in failed:
                return failed[solution, tests]
            spent = failing_seconds.setdefault((solution, tests), [])
            verdicts = self._run(solution, given, spent) if given else self._test(solution, tests)
            if isinstance(verdicts, Failed):
                failed[solution, tests] = verdicts
            return verdicts

        distinct = list(dict.fromkeys(job for row in rows for job in row))
        found = dict(zip(distinct, map_in_threads(run, distinct, CORES), strict=True))
        scores = [_score([found[job] for job in row]) for row in rows]
        for score in scores:
            if score is not None:
                batch.measures["solved"].append(float(score == 1))
                batch.measures["timeouts"].append(float(score == ENDLESS))
        return scores

    def _jobs(self, sample: Sample) -> list[tuple[str, Tests, ProgramRun | None]]:
        """One sandbox for all of the Python tests, and one for each run on an input."""
        columns, settings = sample.prompt.columns, self.settings
        tests = read_tests(
            columns.get(settings.column), columns.get("entry_point"), settings.isolated
        )
        if not tests:
            return []
        solution = solution_of(sample)
        parts = [None, *tests.runs] if tests.files else tests.runs
        return [(solution, tests, part) for part in parts]

    def _run(self, solution: str, run: ProgramRun, spent: list[float]) -> Verdicts:
        """`spent` has the seconds of each of the solution's runs that failed."""
        outcome = self.sandbox.run(solution, run.stdin)
        if outcome.ending in _LIMITS:
            return _LIMITS[outcome.ending]
        if outcome.ending == "finished" and _lines(outcome.stdout) == _lines(run.expected):
            return [True]
        spent.append(outcome.seconds)
        return ENDLESS if sum(spent) > self.failing_seconds else [False]

    def _test(self, solution: str, tests: Tests) -> Verdicts:
        ended, files = self._outcomes(solution, tests)
        if ended.ending in _LIMITS:
            return _LIMITS[ended.ending]
        verdicts = []
        for index, outcomes in enumerate(files):
            counted = [
                outcome == "passed"
                for test, outcome in outcomes.items()
                if outcome != "expected failure"
                and not (outcome == "skipped" == self._with_stand_in(tests)[index].get(test))
            ]
            if not outcomes:  # the solution or the file could not be loaded
                counted = [False]
            verdicts += [all(counted)] if tests.listed and counted else counted
        return verdicts

    def _outcomes(self, solution: str, tests: Tests) -> tuple[Outcome, Outcomes]:
        if any(file.runner == "pytest" for file in tests.files):
            import_module("pytest")  # this caches its bytecode, which the sandbox cannot do
        files = [file._asdict() for file in tests.files]
        job = {"solution": solution, "files": files, "isolated": self.settings.isolated}
        job["failing_seconds"] = self.failing_seconds
        ended = self.sandbox.run_harness(_HARNESS, marshal.dumps(job))
        outcomes: Outcomes = [{} for _ in files]
        for index, outcome, names in map(json.loads, ended.reports):
            if outcome == "unusable":
                raise RewardError(f"a row's tests cannot run in the sandbox: {names[0]}")
            if outcome == "too slow":
                ended = replace(ended, ending="timeout")
            outcomes[index].update(dict.fromkeys(names, outcome))
        return ended, outcomes


def _score(parts: list[Verdicts]) -> float | Failed | None:
    verdicts = []
    for part in parts:
        if isinstance(part, Failed):
            return part
        verdicts += part
    return fmean(verdicts) if verdicts else None


def solution_of(sample: Sample) -> str:
    """The last fenced block that defines something, since examples of its use often follow."""
    prompt, answer = sample.prompt, split_reasoning(sample.response)[1]
    start, _, rest = answer.partition("```")
    opens_its_own = not start.strip() or rest[:1].isalpha()
    if prompt.continued and prompt.text.count("```") % 2 and not opens_its_own:
        joined = prompt.text[prompt.text.rindex("```") :] + answer
        answer = joined if re.match(r"```\w*[ \t]*\n", joined) else answer
    blocks = [
        textwrap.dedent(code)
        for language, code in _FENCED.findall(answer)
        if language.lower() in ("", "py", "python", "python3")
    ]
    if blocks:
        for definition in "(def|class) ", "async def ":  # an example may have an `async def main`
            if defining := [code for code in blocks if re.search(f"(?m)^{definition}", code)]:
                return defining[-1]
        return blocks[-1]
    completes_a_function = prompt.continued and re.match(r"\n*(  |\t)", answer)
    return prompt.text + answer if completes_a_function else answer.strip()


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
