"""Records kept in a file and fetched by number, so that memory holds 8 bytes of each."""

import json
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Spool(Sequence[T]):
    def __init__(self, path: Path, entries: Iterable[Any], build: Callable[[int, Any], T]) -> None:
        """Each entry is stored as JSON. `build` makes the record from its number and its entry."""
        self.path, self.build, self.offsets = path, build, array("q")
        with path.open("wb") as file:
            for entry in entries:
                self.offsets.append(file.tell())
                file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: Any) -> Any:
        with self.path.open("rb") as file:
            file.seek(self.offsets[number])
            return self.build(int(number), json.loads(file.readline()))

    def __iter__(self) -> Iterator[T]:
        with self.path.open("rb") as file:
            yield from (self.build(number, json.loads(line)) for number, line in enumerate(file))

    @contextmanager
    def kept_at(self, path: Path) -> Iterator[None]:
        """Move the file there, and delete it after the block."""
        try:
            self.path = Path(shutil.move(self.path, path))
            yield
        finally:
            path.unlink(missing_ok=True)
