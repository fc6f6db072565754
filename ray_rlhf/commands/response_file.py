"""The file of `eval --output`: every response with its scores, as JSON Lines."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray_rlhf.config.paths import expanded
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.records import LoggedSample
from ray_rlhf.core.storage import is_uri
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.journal import json_line, sample_line

_LINE_STARTS = (b'{"eval_set": ', b'{"model": "this", "eval_set": ')


class ResponseFile:
    """The path is checked at once, since an evaluation may take long."""

    def __init__(self, output: Path | str) -> None:
        if is_uri(str(output)):
            raise InputError(f"the output should be a local file, not {output}")
        self.path = path = Path(os.path.realpath(expanded(str(output))))
        try:
            if path.exists() and not _is_ours(path):
                raise InputError(
                    f"{output} exists, and is not an earlier output of eval; choose another file"
                )
            nearest = next(filter(Path.exists, path.parents))
        except OSError as error:
            raise InputError(f"cannot write {output}: {first_line(error)}") from None
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"cannot write {output}: {nearest} is not a writable folder")

    def write(self, samples: dict[str | None, list[LoggedSample]]) -> None:
        """In a comparison, the keys say which model each list is from."""
        lines = (line for model, own in samples.items() for line in _lines(model, own))
        try:
            write_atomically(self.path, "".join(map(json_line, lines)).encode())
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {first_line(error)}") from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return not start or start.startswith(_LINE_STARTS)


def _lines(model: str | None, samples: list[LoggedSample]) -> Iterator[dict[str, Any]]:
    seen = Counter[tuple[str | None, int | None]]()
    for sample in samples:
        key = sample.eval_set, sample.row
        place = {"eval_set": sample.eval_set, "row": sample.row, "sample": seen[key]}
        seen[key] += 1
        yield ({"model": model} if model else {}) | place | sample_line(sample)
