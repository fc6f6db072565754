"""The share of a row's tests that the response's Python passes, each in a sandbox of its own."""

import re
import textwrap
from collections.abc import Collection
from statistics import fmean

from ray_rlhf.config.rewards import CodeReward
from ray_rlhf.config.settings import Config
from ray_rlhf.envs.sandbox.runner import CORES, Sandbox
from ray_rlhf.errors import InputError
from ray_rlhf.records import Sample
from ray_rlhf.responses import split_reasoning
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.code_tests import Case, read_cases
from ray_rlhf.rewards.deadline import map_in_threads

_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)


class Code:
    def __init__(self, settings: CodeReward, config: Config) -> None:
        self.settings, self.sandbox = settings, Sandbox(config.sandbox)

    @staticmethod
    def check(settings: CodeReward, config: Config, columns: Collection[str]) -> None:
        """On a cluster only the scorer's node needs bubblewrap, so the scorer checks for that."""
        if settings.column not in columns:
            raise InputError(
                f"the reward '{settings.id}' reads its tests from the column '{settings.column}', "
                "which the data lacks; set its `column`"
            )

    def __call__(self, batch: Batch) -> list[float | None]:
        rows = []
        for sample in batch.samples:
            columns, solution = sample.prompt.columns, solution_of(sample)
            cases = read_cases(columns[self.settings.column], columns.get("entry_point"))
            rows.append([(solution, case) for case in cases])
        distinct = list(dict.fromkeys(job for row in rows for job in row))
        results = map_in_threads(self._run, distinct, CORES)
        found = dict(zip(distinct, results, strict=True))
        for row in filter(None, rows):
            batch.measures["solved"].append(float(all(found[job] == "passed" for job in row)))
            batch.measures["timeouts"].append(fmean(found[job] == "timeout" for job in row))
        return [fmean(found[job] == "passed" for job in row) if row else None for row in rows]

    def _run(self, job: tuple[str, Case]) -> str:
        solution, case = job
        if case.source:
            outcome = self.sandbox.run(case.source, imported=solution)
            passed = outcome.ending == "finished"
        else:
            outcome = self.sandbox.run(solution, case.stdin)
            same = _lines(outcome.stdout) == _lines(case.expected)
            passed = same and outcome.ending in ("finished", "exited")
        return "passed" if passed else outcome.ending


def solution_of(sample: Sample) -> str:
    """The last fenced block that defines something, since examples of its use often follow."""
    answer = split_reasoning(sample.response)[1]
    blocks = [
        textwrap.dedent(code)
        for language, code in _FENCED.findall(answer)
        if language.lower() in ("", "py", "python", "python3")
    ]
    if blocks:
        defining = [code for code in blocks if re.search(r"^(def|class) ", code, re.MULTILINE)]
        return (defining or blocks)[-1]
    completes_a_function = sample.prompt.continued and re.match(r"\n*(  |\t)", answer)
    return sample.prompt.text + answer if completes_a_function else answer.strip()


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
