"""A run's folder. Only the driver writes to it, so the nodes need share no disk."""

import secrets
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

import yaml

from ray_rlhf.config.paths import input_paths
from ray_rlhf.config.runs import BASE, HELD_OUT, INITIAL, RESULT_MARKS, STAMP
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.places import RESULTS, is_address, joined
from ray_rlhf.records import Result, StepResult
from ray_rlhf.store import journal
from ray_rlhf.store.checkpoints import Checkpoint, Checkpoints
from ray_rlhf.store.files import write_whole
from ray_rlhf.store.output import REPORT, Output

_TRACKING_ID = "tracking_id.txt"
_HEADER = "# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.\n"


class RunFolder(Output):
    contents = (
        *("config.yaml", *journal.FILES, "logs", HELD_OUT, *RESULTS, STAMP, "checkpoints"),
        *(BASE, INITIAL, REPORT, _TRACKING_ID, "tensorboard"),
    )

    def __init__(self, output_dir: str) -> None:
        super().__init__(output_dir)
        self.journal = journal.Journal(self.path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def finished(self) -> bool:
        return any((self.path / name / mark).exists() for name, mark in RESULT_MARKS.items())

    def check(self, config: Config) -> None:
        """Refuse a folder in which starting would disturb anything but an earlier run."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"output_dir: {nearest} is a file, not a folder")
        if is_address(self.place) and not self._mirror:
            return  # until it is held
        present, settings = self._present(), self.path / "config.yaml"
        ours = settings.is_file() and settings.read_bytes().startswith(_HEADER.encode())
        if present and not ours:
            raise InputError(
                f"output_dir: {self.place} holds a {present[0].name} that is not from a run; "
                "choose another folder"
            )
        for dotted, place in input_paths(config, addresses=True):
            own = [joined(self.place, path.name) for path in present]
            if present and (place == Path(self.place) or any(map(place.is_relative_to, own))):
                raise InputError(
                    f"{dotted} is part of the earlier run in {self.place}; "
                    "choose another output_dir"
                )

    def start(self, config: Config, held_out_hash: str | None, resuming: bool) -> str | None:
        """Write the settings. What they supersede is moved aside, and its new place returned."""
        with self._writing(InputError):
            present = self._present()
            if resuming:
                present = [path for path in present if path.name in (*RESULTS, STAMP)]
            moved_to = self._set_aside(present) if present else None
            self._upload()
            settings = config.model_dump()
            settings["train"]["resume"] = True
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            write_whole(self.path / "config.yaml", (_HEADER + text).encode())
            self.logs.mkdir(exist_ok=True)
            if held_out_hash:
                write_whole(self.path / HELD_OUT, held_out_hash.encode())
            self._upload()
        return moved_to

    def tracking_id(self) -> str:
        """What trackers know this run by. It is made when it is first asked for."""
        if not (path := self.path / _TRACKING_ID).exists():
            with self._writing():
                write_whole(path, secrets.token_hex(8).encode())
        return path.read_text().strip()

    def keep_start(self, write: Callable[[Path], None]) -> None:
        """What `write` puts in a folder appears in this one only once it is whole."""
        partial = self.path / ".start.partial"
        with self._writing():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial)
            for path in partial.iterdir():
                path.rename(self.path / path.name)
            partial.rmdir()
            self._upload()

    def rewind(self, to: Checkpoint | None) -> None:
        """Forget the steps after a checkpoint, or all of them."""
        step = to.snapshot.step if to else -1
        with self._writing():
            self.checkpoints.clear_after(step)
            self.journal.cut_after(step)
            self._upload()

    def record(self, result: StepResult) -> None:
        with self._writing():
            self.journal.record(result)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        with self._writing():
            self.journal.flush()
            self.checkpoints.save(checkpoint, keep)
            self._upload()

    def finish(self, name: str, result: Result) -> None:
        """The result takes its name only once it is whole."""
        partial = self.path / f".{name}.partial"
        with self._writing():
            shutil.rmtree(partial, ignore_errors=True)
            for file, content in result.files.items():
                write_whole(partial / file, content)
            partial.rename(self.path / name)
            self._upload()

    def _set_aside(self, paths: list[Path]) -> str:
        names = (f"previous/{number}" for number in count(1))
        name = next(name for name in names if not (self.path / name).exists())
        (self.path / name).mkdir(parents=True)
        shutil.copy(self.path / "config.yaml", self.path / name)
        for path in reversed(paths):  # config.yaml, which marks the rest as ours, last
            path.replace(self.path / name / path.name)
        return joined(self.place, name)
