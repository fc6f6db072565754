"""Writing a file so that a crash leaves either the old one or the new."""

import os
from pathlib import Path

from ray_rlhf.places import Remote, is_address


def write_into(place: str, name: str, content: bytes) -> None:
    if not is_address(place):
        return write_whole(Path(place, name), content)
    remote = Remote(place)
    with remote.opening(), remote.write(name) as file:
        file.write(content)


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
