"""Carrying the user's files from the driver's node to a worker whose node lacks them."""

import zlib
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

import ray

from ray_rlhf.config.paths import input_paths, modules_beside
from ray_rlhf.config.settings import Config
from ray_rlhf.places import SUBFOLDERS, cached, is_needed

_PIECE, _SAMPLED = 2**26, 2**22

Files = dict[str, tuple[int, int] | None]  # signatures, by name within a folder


@dataclass(frozen=True)
class Inputs:
    """What lies at each local path of the settings, apart from the data."""

    found: dict[str, tuple[Path, Files]]

    @classmethod
    def of(cls, config: Config, rewards: bool) -> Self:
        found = {}
        for dotted, path in input_paths(config):
            if not dotted.startswith("data." if rewards else ("data.", "rewards.")):
                folder = path if path.is_dir() else path.parent
                files = {str(file.relative_to(folder)): _signature(file) for file in _needed(path)}
                found[dotted] = folder, files
        return cls(found)

    def carried(self, config: Config, relay: Any) -> Config:
        """The settings, with copies on this node in place of what it lacks or has otherwise."""
        for dotted, (folder, files) in self.found.items():
            if any(_signature(folder / name) != wanted for name, wanted in files.items()):
                copy = cached((folder, files), partial(_fetch, relay, folder, files))
                *parents, key = dotted.split(".")
                owner = reduce(_child, parents, config)
                setattr(owner, key, getattr(owner, key).replace(str(folder), str(copy), 1))
        return config


def _needed(path: Path) -> list[Path]:
    if path.suffix == ".py":
        files = modules_beside(path)
    else:
        files = [path, *(file for name in (".", *SUBFOLDERS) for file in (path / name).glob("*"))]
    return sorted(file for file in files if file.is_file() and is_needed(file.name))


def _signature(path: Path) -> tuple[int, int] | None:
    """A file's size, and a checksum of both its ends."""
    try:
        with path.open("rb") as file:
            head, size = file.read(_SAMPLED), path.stat().st_size
            file.seek(max(size - _SAMPLED, 0))
            return size, zlib.crc32(head + file.read())
    except OSError:
        return None


def _fetch(relay: Any, folder: Path, files: Files, target: Path) -> None:
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (target / name).open("wb") as file:
            while piece := ray.get(relay.read.remote(folder / name, file.tell(), _PIECE)):
                file.write(piece)


def _child(node: Any, key: str) -> Any:
    return node[int(key)] if key.isdecimal() else getattr(node, key)
