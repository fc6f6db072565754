"""Files that grow, in a store that cannot append: what is added to one is uploaded as a part.

`.parts/samples.jsonl/7-1024` is that file's part number 7, and replaces all from byte 1,024 on. An
empty part only shortens the file. The parts apply in order, and give the same result on a file
that has them already, even after the first few have been deleted.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ray_rlhf.core.storage import Remote

PARTS = ".parts"


class Part(NamedTuple):
    file: str
    number: int
    offset: int

    @property
    def name(self) -> str:
        folder, slash, file = self.file.rpartition("/")
        return f"{folder}{slash}{PARTS}/{file}/{self.number}-{self.offset}"


def parts_among(names: Iterable[str]) -> dict[str, list[Part]]:
    """Each file's parts, in order."""
    matches = (re.fullmatch(rf"(.*/)?\{PARTS}/([^/]+)/(\d+)-(\d+)", name) for name in names)
    found = [Part((m[1] or "") + m[2], int(m[3]), int(m[4])) for m in matches if m]
    parts = defaultdict(list)
    for part in sorted(found):
        parts[part.file].append(part)
    return parts


def upload_part(remote: Remote, part: Part, folder: Path) -> None:
    with TemporaryDirectory(prefix=".part-", dir=folder) as scratch:
        (copy := Path(scratch, part.name)).parent.mkdir(parents=True)
        with (folder / part.file).open("rb") as source, copy.open("wb") as target:
            source.seek(part.offset)
            shutil.copyfileobj(source, target)
        remote.upload(part.name, Path(scratch))


def download(remote: Remote, name: str, parts: list[Part], folder: Path) -> None:
    remote.download(name, folder)
    for part in parts:
        with TemporaryDirectory(prefix=".part-", dir=folder) as scratch:
            remote.download(part.name, Path(scratch))
            with (
                Path(scratch, part.name).open("rb") as source,
                (folder / name).open("ab") as target,
            ):
                target.truncate(part.offset)
                shutil.copyfileobj(source, target)


def download_whole(remote: Remote, is_wanted: Callable[[str], bool], folder: Path) -> None:
    """Download the wanted files, at any depth, of runs that may be live."""

    def attempt() -> None:
        names = [name for name, info in remote.entries(recursive=True).items() if info.is_file]
        parts = parts_among(names)
        for name in filter(is_wanted, names):
            download(remote, name, parts[name], folder)

    with suppress(FileNotFoundError):  # a run has just joined a file's parts
        return attempt()
    return attempt()
