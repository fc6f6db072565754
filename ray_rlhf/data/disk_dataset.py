"""A dataset in a JSON Lines file, with only an 8-byte offset in memory for each record."""

import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def temporary_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        yield Path(folder, "tokens")


class DiskDataset(Sequence[T]):
    def __init__(self, path: Path, entries: Iterable[Any], build: Callable[[int, Any], T]) -> None:
        """Each entry is stored as JSON. `build` makes the record from its number and its entry."""
        self.path, self.build, self.offsets = path, build, array("q")
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for entry in entries:
                self.offsets.append(file.tell())
                file.write(line := json.dumps(entry, separators=(",", ":")).encode() + b"\n")
                digest.update(line)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: Any) -> Any:
        return self.take([int(number)])[0]

    def take(self, numbers: list[int]) -> list[T]:
        records = []
        with self.path.open("rb") as file:
            for number in numbers:
                file.seek(self.offsets[number])
                records.append(self.build(number, json.loads(file.readline())))
        return records

    def __iter__(self) -> Iterator[T]:
        with self.path.open("rb") as file:
            yield from (self.build(number, json.loads(line)) for number, line in enumerate(file))

    @contextmanager
    def moved_to(self, path: Path) -> Iterator[None]:
        """Move the file there, and delete it after the block."""
        try:
            self.path = Path(shutil.move(self.path, path))
            yield
        finally:
            path.unlink(missing_ok=True)
