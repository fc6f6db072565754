"""The files of a run that grow by the step: its metrics and its samples."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray_rlhf.records import Example, Metrics, StepResult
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

    def steps(self) -> dict[int, Metrics]:
        """What is null or not a number is left out."""
        return {
            row.pop("step"): {name: v for name, v in row.items() if isinstance(v, int | float)}
            for row in _rows(self.metrics)
        }

    def ends(self) -> dict[int, list[Example]]:
        """The first step's samples and the last's: the held-out ones, if there are any."""
        found: dict[int, list[Example]] = {}
        for row in _rows(self.eval_samples if self.eval_samples.exists() else self.samples):
            if (step := row.pop("step")) not in found and len(found) == 2:
                found.popitem()
            with suppress(TypeError):
                example = Example(**row)
                found.setdefault(step, []).append(example)
        return found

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


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """Those that can be read. A live run may be in the middle of its last."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                if isinstance((row := json.loads(line))["step"], int):
                    yield row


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
