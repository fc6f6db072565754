"""A run's metrics and samples, in JSON Lines files that grow with each step.

The lines are in the order of their steps, so recent steps are found from a file's end. No file is
held in memory.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, StepResult, is_evaluated

FILES = (
    "metrics.jsonl",
    "samples.jsonl",
    "eval_samples.jsonl",
    "eval_scores.jsonl",
    "worst_samples.jsonl",
)
_BLOCK_BYTES = 2**13


class Journal:
    def __init__(self, folder: Path) -> None:
        self.paths = [folder / name for name in FILES]
        self.metrics, self.samples, self.eval_samples, self.scores, self.worst = self.paths

    def record(self, result: StepResult) -> None:
        _append(self.metrics, result.step, [result.metrics])
        _append(self.samples, result.step, map(sample_line, result.samples))
        if spread := [sample for sample in result.eval_samples if not sample.worst]:
            _append(self.eval_samples, result.step, map(sample_line, spread))
        if worst := [sample for sample in result.eval_samples if sample.worst]:
            _append(self.worst, result.step, map(sample_line, worst))
        if result.eval_scores:
            _append(self.scores, result.step, [{"scores": result.eval_scores}])

    @property
    def last_step(self) -> int | None:
        return _last_step(self.metrics)

    def each_step(self, start: int = 0) -> Iterator[tuple[int, Metrics]]:
        """Each step from `start` on, and those of its metrics that are not null."""
        for step, row in _rows(self.metrics, start):
            yield step, {name: v for name, v in row.items() if isinstance(v, int | float)}

    def unevaluated(self, step: int) -> StepResult | None:
        """The step's record, unless it has an evaluation."""
        metrics, samples = _rows_at(self.metrics, step), _rows_at(self.samples, step)
        if not metrics or is_evaluated(metrics[0]):
            return None
        numbers = {name: math.nan if value is None else value for name, value in metrics[0].items()}
        return StepResult(step, numbers, [LoggedSample(**row) for row in samples], [])

    def eval_scores(self, step: int) -> EvalScores:
        """The values of the step's evaluation for each prompt. Older runs have none."""
        return next((row["scores"] for row in _rows_at(self.scores, step) if "scores" in row), {})

    def first_and_last_samples(self) -> dict[int, list[LoggedSample]]:
        """The first step's samples and the last's: the held-out ones, if there are any."""
        path = self.eval_samples if self.eval_samples.exists() else self.samples
        first, last = next((step for step, _ in _rows(path)), None), _last_step(path)
        if first is None or last is None:
            return {}
        ends = {first: _leading(_rows(path), first), last: _rows_at(path, last)}
        return {step: samples for step, rows in ends.items() if (samples := _samples(rows))}

    def worst_samples(self) -> dict[int, list[LoggedSample]]:
        """The worst held-out rows of the last evaluation, by its step. Older runs have none."""
        last = _last_step(self.worst)
        return {} if last is None else {last: _samples(_rows_at(self.worst, last))}

    def flush(self) -> None:
        """Call before saving a checkpoint, so that it never gets to the disk before its steps."""
        for path in filter(Path.exists, self.paths):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def cut_after(self, step: int) -> None:
        """Delete the lines of later steps, and a line that a crash left unfinished."""
        for path in filter(Path.exists, self.paths):
            if (size := _offset_of(path, step + 1)) < path.stat().st_size:
                os.truncate(path, size)


def sample_line(sample: LoggedSample) -> dict[str, Any]:
    """A single-turn sample's line has none of an episode's keys."""
    return {
        key: value for key, value in asdict(sample).items() if value is not None or key == "reward"
    }


def _samples(rows: list[dict[str, Any]]) -> list[LoggedSample]:
    samples = []
    for row in rows:
        with suppress(TypeError):  # a damaged line
            samples.append(LoggedSample(**row))
    return samples


def _rows(path: Path, start: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """The step and the other keys of each line that parses, from step `start` on."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(_offset_of(path, start) if start else 0)
        yield from filter(None, map(_parsed, file))


def _rows_at(path: Path, step: int) -> list[dict[str, Any]]:
    return _leading(_rows(path, step), step)


def _leading(rows: Iterable[tuple[int, dict[str, Any]]], step: int) -> list[dict[str, Any]]:
    return [row for _, row in takewhile(lambda line: line[0] == step, rows)]


def _last_step(path: Path) -> int | None:
    return next((parsed[0] for _, line in _backwards(path) if (parsed := _parsed(line))), None)


def _offset_of(path: Path, step: int) -> int:
    """Where the lines of this step and later ones begin, or else any unfinished last line."""
    offset = path.stat().st_size
    for start, line in _backwards(path):
        parsed = _parsed(line)
        if parsed and parsed[0] < step:
            break
        if parsed or not line.endswith(b"\n"):
            offset = start
    return offset


def _backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset, from the last to the first."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        searched = end - 1  # the line that ends at `end` has no newline from here on, but its own
        while end:
            block = max(searched - _BLOCK_BYTES, 0)
            file.seek(block)
            newline = file.read(searched - block).rfind(b"\n")
            if newline < 0 and block:
                searched = block
                continue
            start = file.seek(block + newline + 1)
            yield start, file.read(end - start)
            end, searched = start, start - 1


def _parsed(line: bytes) -> tuple[int, dict[str, Any]] | None:
    """None for a damaged line. A live run may be in the middle of writing its last."""
    with suppress(ValueError, KeyError, TypeError):
        if isinstance((row := json.loads(line))["step"], int):
            return row.pop("step"), row
    return None


def _append(path: Path, step: int, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json_line({"step": step} | row) for row in rows)


def json_line(row: dict[str, Any]) -> str:
    strict = {  # JSON has no NaN
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(strict) + "\n"
