"""The files of a run that grow by the step: its metrics and its samples."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray_rlhf.records import StepResult
from ray_rlhf.store.files import write_whole

FILES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")


class Journal:
    def __init__(self, folder: Path) -> None:
        self.metrics, self.samples, self.eval_samples = self.paths = [folder / n for n in FILES]

    def record(self, result: StepResult) -> None:
        _append(self.metrics, result.step, [result.metrics])
        _append(self.samples, result.step, map(asdict, result.examples))
        if result.eval_examples:
            _append(self.eval_samples, result.step, map(asdict, result.eval_examples))

    def flush(self) -> None:
        """So that no checkpoint is on the disk before the steps that led to it."""
        for path in filter(Path.exists, self.paths):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def cut_after(self, step: int) -> None:
        """Later steps will be done again. So will the one whose line a crash left torn."""
        for path in filter(Path.exists, self.paths):
            with path.open("rb") as file:
                kept = [line for line in file if _step(line) <= step]
            write_whole(path, b"".join(kept))


def _step(line: bytes) -> float:
    """A line that cannot be read stays, unless it was never finished."""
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
