"""Checkpoints on disk. The manifest is written last, and marks a checkpoint as complete."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ray_rlhf.config import migrations
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.records import CHECKPOINT_TENSORS, CheckpointCounters, Snapshot
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.record import Record

FORMAT = 2
MANIFEST, ORIGIN = "manifest.json", "origin.json"
_STATE = "state.json"
_FILES = CHECKPOINT_TENSORS, _STATE


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    record: Record  # of the inputs of the run that it belongs to


class Checkpoints:
    """A run's `checkpoints/` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exist(self) -> bool:
        return bool(self._complete())

    def save(
        self, sent: CheckpointCounters, received: Path, record: Record, keep: int
    ) -> Checkpoint:
        """Complete the checkpoint whose tensors are in the folder `received`."""
        state = {"step": sent.step, "counters": sent.counters, "inputs": record}
        write_atomically(received / _STATE, _json(state))
        hashes = {name: fingerprint([received / name]) for name in _FILES}
        write_atomically(received / MANIFEST, _json({"format": FORMAT, "sha256": hashes}))
        self.write_record(record)
        folder = self.path / f"step-{sent.step:06d}"
        folder.mkdir(parents=True, exist_ok=True)
        for name in (*_FILES, MANIFEST):
            (received / name).replace(folder / name)
        for old in self._complete()[:-keep]:
            (old / MANIFEST).unlink()
            shutil.rmtree(old)
        return Checkpoint(Snapshot(sent.step, folder / CHECKPOINT_TENSORS, sent.counters), record)

    def latest(self) -> tuple[Checkpoint | None, list[str]]:
        """The latest valid checkpoint, and a message for each damaged one after it."""
        faults: list[str] = []
        for folder in reversed(self._complete()):
            try:
                return _read(folder), faults
            except (OSError, ValueError, KeyError, TypeError) as error:
                faults.append(f"checkpoints/{folder.name} is damaged ({first_line(error)})")
        return None, faults

    def write_record(self, record: Record) -> None:
        write_atomically(self.path.with_name(ORIGIN), _json({"inputs": record}))

    def record(self) -> Record | None:
        """That of the run, which is also stored beside the folder. It reads no tensors."""
        states = (folder / _STATE for folder in reversed(self._complete()))
        for path in (self.path.with_name(ORIGIN), *states):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return migrations.record(json.loads(path.read_bytes()))
        return None

    def clear_after(self, step: int) -> None:
        """Rename the damaged checkpoints after this step, and delete the incomplete ones."""
        complete = self._complete()
        for at, folder in self._folders().items():
            if folder not in complete:
                shutil.rmtree(folder)
            elif at > step:
                names = (self.path / f"damaged-{number}-{folder.name}" for number in count(1))
                folder.rename(next(name for name in names if not name.exists()))

    def _folders(self) -> dict[int, Path]:
        named = (re.fullmatch(r"step-(\d+)", path.name) for path in self.path.glob("step-*/"))
        return dict(sorted((int(found[1]), self.path / found[0]) for found in named if found))

    def _complete(self) -> list[Path]:
        return [folder for folder in self._folders().values() if (folder / MANIFEST).exists()]


def _read(folder: Path) -> Checkpoint:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > FORMAT:
        raise InputError(
            f"checkpoints/{folder.name} has format {manifest['format']}, and this ray-rlhf reads "
            f"up to format {FORMAT}; upgrade it"
        )
    for name in _FILES:
        if fingerprint([folder / name]) != manifest["sha256"][name]:
            raise ValueError(f"{name} is not as it was written")
    state = json.loads((folder / _STATE).read_bytes())
    return Checkpoint(
        Snapshot(state["step"], folder / CHECKPOINT_TENSORS, state["counters"]),
        migrations.record(state),
    )


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
