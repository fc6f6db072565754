"""A run's folder."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from ray_rlhf.config.paths import expanded, input_paths
from ray_rlhf.config.runs import HELD_OUT
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.records import StepResult

_HEADER = "# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.\n"
_CONTENTS = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "eval_samples.jsonl",
    "adapter",
    "model",
    "logs",
    "stage.json",
    HELD_OUT,
)


class RunFolder:
    def __init__(self, output_dir: str) -> None:
        if "://" in output_dir:
            raise InputError(f"output_dir should be a folder, not the address {output_dir}")
        self.path = Path(expanded(output_dir)).resolve()
        self.logs = self.path / "logs"
        self.spool = self.path / ".tokens"  # where the learner reads its data, while it runs

    def check(self, config: Config) -> None:
        """Refuse a folder in which starting would disturb anything but an earlier run."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"output_dir: {nearest} is a file, not a folder")
        present, settings = self._present(), self.path / "config.yaml"
        ours = settings.is_file() and settings.read_bytes().startswith(_HEADER.encode())
        if present and not ours:
            raise InputError(
                f"output_dir: {self.path} holds a {present[0].name} that is not from a run; "
                "choose another folder"
            )
        for dotted, path in input_paths(config):
            if present and (path == self.path or any(map(path.is_relative_to, present))):
                raise InputError(
                    f"{dotted} is part of the earlier run in {self.path}; choose another output_dir"
                )

    def start(self, config: Config, held_out_hash: str | None) -> Path | None:
        """Write the settings. An earlier run is moved aside first, and its new place returned."""
        moved_to = None
        try:
            if present := self._present():
                places = (self.path / "previous" / str(number) for number in count(1))
                moved_to = next(place for place in places if not place.exists())
                moved_to.mkdir(parents=True)
                for path in reversed(present):  # config.yaml, which marks the rest as ours, last
                    path.rename(moved_to / path.name)
            self.path.mkdir(parents=True, exist_ok=True)
            text = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
            (self.path / "config.yaml").write_text(_HEADER + text, encoding="utf-8")
            self.logs.mkdir()
            if held_out_hash:
                (self.path / HELD_OUT).write_text(held_out_hash, encoding="utf-8")
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None
        return moved_to

    def record(self, result: StepResult) -> None:
        self._append("metrics.jsonl", result.step, [result.metrics])
        self._append("samples.jsonl", result.step, map(asdict, result.examples))
        if result.eval_examples:
            self._append("eval_samples.jsonl", result.step, map(asdict, result.eval_examples))

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A folder to fill. It takes its name only once it is whole."""
        partial = self.path / f".{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        yield partial
        partial.rename(self.path / name)

    def _present(self) -> list[Path]:
        return [self.path / name for name in _CONTENTS if (self.path / name).exists()]

    def _append(self, name: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            for row in rows:
                strict = {  # JSON has no NaN
                    key: None if isinstance(value, float) and not math.isfinite(value) else value
                    for key, value in row.items()
                }
                file.write(json.dumps({"step": step} | strict) + "\n")
