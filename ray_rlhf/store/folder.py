"""A run's folder. Only the driver writes to it, so the nodes need share no disk."""

import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ray_rlhf.config import migrations
from ray_rlhf.config.documents import to_yaml
from ray_rlhf.config.loading import STORED_HEADER, load_config
from ray_rlhf.config.paths import input_paths
from ray_rlhf.config.secrets import has_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import BestStep, CheckpointCounters, FilePiece, StepResult
from ray_rlhf.core.storage import RESULTS, is_uri, join_path
from ray_rlhf.store import journal
from ray_rlhf.store.best import BEST, EARLIER_BEST, RECORD, BestSteps
from ray_rlhf.store.checkpoints import ORIGIN, Checkpoint, Checkpoints
from ray_rlhf.store.files import append, stored_settings, write_atomically
from ray_rlhf.store.finished import BASE, INITIAL, RESULT_MARKERS
from ray_rlhf.store.output import REPORT, OutputFolder
from ray_rlhf.store.record import Record, recorded_settings

_TRACKING_ID, _FORCED = "tracking_id.txt", "forced.jsonl"


class RunFolder(OutputFolder):
    """It writes what the controller gives it so that a crash loses nothing."""

    contents = (
        *("config.yaml", *journal.FILES, "logs", *RESULTS, "checkpoints", *migrations.FORMER_FILES),
        *(BASE, INITIAL, ORIGIN, REPORT, _TRACKING_ID, _FORCED, "tensorboard", BEST, EARLIER_BEST),
    )

    def __init__(self, output_dir: str) -> None:
        super().__init__(output_dir)
        self.journal = journal.Journal(self.path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.best = BestSteps(self.path, self._upload)
        self._incoming = self.path / ".incoming"  # a checkpoint's or the result's files, so far

    @property
    def finished(self) -> bool:
        results = (path for path in self._present() if path.name in RESULT_MARKERS)
        return any((path / RESULT_MARKERS[path.name]).exists() for path in results)

    @property
    def stopped_at(self) -> int | None:
        """The last step of a run that finished before its `train.steps`."""
        last = self.journal.last_step if self.finished else None
        if last is None or last == load_config(self.path / "config.yaml").train.steps:
            return None
        return last

    @property
    def last_accepted_step(self) -> int:
        """The step from which the run last went on with a change; -1 if it never did."""
        with suppress(OSError, ValueError, LookupError):
            return int(json.loads((self.path / _FORCED).read_bytes().splitlines()[-1])["step"])
        return -1

    def stored_record(self) -> Record:
        """That of the run here. Without one, its config.yaml stands in."""
        if record := self.checkpoints.record():
            return record
        return migrations.from_config(recorded_settings(load_config(self.path / "config.yaml")))

    def settings_to_keep(self) -> Record:
        """The values that the run here gives to unset settings; empty if it cannot go on."""
        if not (self._present() and (self.finished or self.checkpoints.exist)):
            return {}
        steps = stored_settings(str(self.path))["train"]["steps"]
        return {"train.steps": steps} | self.stored_record()

    def check(self, config: Config) -> None:
        """Refuse a folder in which starting would disturb anything but an earlier run."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"output_dir: {nearest} is a file, not a folder")
        if is_uri(self.uri) and not self._mirror:
            return  # a remote folder is checked once it is locked and downloaded
        present = self._present()
        if foreign := [path for path in self._existing(config.model_dump()) if path not in present]:
            raise InputError(
                f"output_dir: {self.uri} holds a {foreign[0].name} that is not from a run; "
                "choose another folder"
            )
        for dotted, source in input_paths(config, uris=True):
            own = [join_path(self.uri, path.name) for path in present]
            if present and (source == Path(self.uri) or any(map(source.is_relative_to, own))):
                raise InputError(
                    f"{dotted} is part of the earlier run in {self.uri}; choose another output_dir"
                )

    def start(self, config: Config, record: Record, resuming: bool) -> str | None:
        """Write config.yaml. If earlier files had to move to previous/, return where they are."""
        self._wait_seconds = config.cluster.wait_seconds
        with self._writing(InputError):
            present = self._present()
            if resuming:
                present = [path for path in present if path.name in RESULTS]
            moved_to = self._move_to_previous(present) if present else None
            self._upload()
            self._write_settings(config)
            self.logs.mkdir(exist_ok=True)
            if not resuming:  # otherwise the record changes with the next checkpoint
                self.checkpoints.write_record(record)
            self._upload()
        return moved_to

    def replace_settings(self, config: Config) -> None:
        with self._writing():
            self._write_settings(config)

    def record_accepted(self, checkpoint: Checkpoint | None, changes: list[str]) -> None:
        """Add a line to forced.jsonl, if the run goes on with mended code or by force."""
        if checkpoint and changes:
            line = json.dumps({"step": checkpoint.snapshot.step, "changes": changes})
            with self._writing(), (self.path / _FORCED).open("a", encoding="utf-8") as file:
                print(line, file=file)

    def tracking_id(self) -> str:
        """The id under which trackers know this run. It is created on first use."""
        if not (path := self.path / _TRACKING_ID).exists():
            with self._writing():
                write_atomically(path, secrets.token_hex(8).encode())
        return path.read_text().strip()

    def save_init(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a temporary folder, and then move its contents into this one."""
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
            self.discard_received()
            self.checkpoints.clear_after(step)
            self._with_room(lambda: self.journal.cut_after(step))
            self.best.rewind(step)
            self._upload()

    def record(self, result: StepResult, again: bool = False) -> None:
        """With `again`, it replaces the last step's record."""
        attempts = count(int(again))

        def write() -> None:
            if next(attempts):
                self.journal.cut_after(result.step - 1)
            self.journal.record(result)

        with self._writing():
            self._with_room(write)

    def discard_received(self) -> None:
        shutil.rmtree(self._incoming, ignore_errors=True)

    def receive(self, piece: FilePiece) -> None:
        with self._receiving():
            self._with_room(lambda: append(self._incoming / piece.name, piece.data))

    def save(self, sent: CheckpointCounters, record: Record, keep: int) -> Checkpoint:
        """Make a checkpoint of what was received."""
        with self._receiving():
            self.journal.flush()
            checkpoint = self._with_room(
                lambda: self.checkpoints.save(sent, self._incoming, record, keep)
            )
            self._incoming.rmdir()
            self.best.prune()
            self._upload()
        return checkpoint

    def keep_best(self, best: BestStep) -> None:
        """Make `best/` of what was received."""
        with self._receiving():
            self._with_room(lambda: self.best.replace(best, self._incoming))
            self._upload()

    def retire_best(self) -> str:
        """Move `best/` to previous/, and return where it is."""
        with self._writing():
            shutil.rmtree(self.best.earlier, ignore_errors=True)
            moved_to = self._move_to_previous([self.best.path])
            self._upload()
        return moved_to

    def finish(self, name: str) -> None:
        """Make the result of what was received."""
        with self._receiving():
            self._incoming.rename(self.path / name)
            self._upload(whole=True)

    def _write_settings(self, config: Config) -> None:
        settings = config.model_dump()
        settings["train"]["resume"] = True
        text = f"%YAML 1.2\n---\n{to_yaml(settings)}"
        private = has_secrets(settings)
        write_atomically(self.path / "config.yaml", (STORED_HEADER + text).encode(), private)

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        with self._writing():
            try:
                yield
            except OSError:
                self.discard_received()  # a full disk needs the room back
                raise

    def _present(self) -> list[Path]:
        """The earlier run's files. A `model/` beside a run that writes none is the user's own."""
        settings = self.path / "config.yaml"
        ours = settings.is_file() and settings.read_bytes().startswith(STORED_HEADER.encode())
        present = self._existing(stored_settings(str(self.path))) if ours else []
        has_best = self._mirror or (self.best.path / RECORD).exists()
        return [path for path in present if path.name != BEST or has_best]

    def _existing(self, settings: dict[str, Any]) -> list[Path]:
        """What is there, of the files that a run with these settings may write."""
        init = (settings.get("lora") or {}).get("init")
        unused = {"model" if init else "adapter"}
        unused |= {"loftq": set(), "calibrated": {BASE}}.get(str(init), {BASE, INITIAL})
        paths = (self.path / name for name in self.contents if name not in unused)
        return list(filter(Path.exists, paths))

    def _move_to_previous(self, paths: list[Path]) -> str:
        names = (f"previous/{number}" for number in count(1))
        name = next(name for name in names if not (self.path / name).exists())
        (self.path / name).mkdir(parents=True)
        shutil.copy(self.path / "config.yaml", self.path / name)
        for path in reversed(paths):  # config.yaml moves last, since it marks the rest as ours
            path.replace(self.path / name / path.name)
        return join_path(self.uri, name)
