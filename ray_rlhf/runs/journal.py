"""A run's metrics and samples, in JSON Lines files that grow with each step."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray_rlhf.records import EvalScores, LoggedSample, Metrics, StepResult, is_evaluated
from ray_rlhf.runs.files import write_atomically

FILES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "eval_scores.jsonl")


class Journal:
    def __init__(self, folder: Path) -> None:
        self.paths = [folder / name for name in FILES]
        self.metrics, self.samples, self.eval_samples, self.scores = self.paths

    def record(self, result: StepResult) -> None:
        _append(self.metrics, result.step, [result.metrics])
        _append(self.samples, result.step, map(_line, result.samples))
        if result.eval_samples:
            _append(self.eval_samples, result.step, map(_line, result.eval_samples))
        if result.eval_scores:
            _append(self.scores, result.step, [{"scores": result.eval_scores}])

    def steps(self) -> dict[int, Metrics]:
        """Each step's metrics, without those that are null."""
        return {
            row.pop("step"): {name: v for name, v in row.items() if isinstance(v, int | float)}
            for row in _rows(self.metrics)
        }

    def unevaluated(self, step: int) -> StepResult | None:
        """The step's record, unless it has an evaluation."""
        metrics, samples = (
            [row for row in _rows(path) if row.pop("step") == step]
            for path in (self.metrics, self.samples)
        )
        if not metrics or is_evaluated(metrics[0]):
            return None
        numbers = {name: math.nan if value is None else value for name, value in metrics[0].items()}
        return StepResult(step, numbers, [LoggedSample(**row) for row in samples], [])

    def eval_scores(self) -> dict[int, EvalScores]:
        """By step, each evaluation's values for each prompt. Older runs have none."""
        return {row["step"]: row["scores"] for row in _rows(self.scores) if "scores" in row}

    def first_and_last_samples(self) -> dict[int, list[LoggedSample]]:
        """The first step's samples and the last's: the held-out ones, if there are any."""
        found: dict[int, list[LoggedSample]] = {}
        for row in _rows(self.eval_samples if self.eval_samples.exists() else self.samples):
            if (step := row.pop("step")) not in found and len(found) == 2:
                found.popitem()
            with suppress(TypeError):
                sample = LoggedSample(**row)
                found.setdefault(step, []).append(sample)
        return found

    def flush(self) -> None:
        """Call before saving a checkpoint, so that it never gets to the disk before its steps."""
        for path in filter(Path.exists, self.paths):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def cut_after(self, step: int) -> None:
        """Delete the lines of later steps, and a line that a crash left unfinished."""
        for path in filter(Path.exists, self.paths):
            with path.open("rb") as file:
                lines = [line for line in file if _step(line) <= step]
            write_atomically(path, b"".join(lines))


def _line(sample: LoggedSample) -> dict[str, Any]:
    """A single-turn sample's line has none of an episode's keys."""
    return {key: one for key, one in asdict(sample).items() if one is not None or key == "reward"}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that parse. A live run may be in the middle of writing its last."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                if isinstance((row := json.loads(line))["step"], int):
                    yield row


def _step(line: bytes) -> float:
    """A line that does not parse counts as early if it is finished, and otherwise as late."""
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return -math.inf if line.endswith(b"\n") else math.inf


def _append(path: Path, step: int, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for row in rows:
            strict = {  # JSON has no NaN
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in row.items()
            }
            file.write(json.dumps({"step": step} | strict) + "\n")
