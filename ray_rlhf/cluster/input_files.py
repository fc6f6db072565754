"""Copying the user's models and adapters to a worker whose node lacks them."""

from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

from ray_rlhf.cluster.services import FileServer, Services
from ray_rlhf.config.fields import (
    has_mark,
)
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.paths import input_paths
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import SUBFOLDERS, cached_folder, is_needed
from ray_rlhf.store.bases import file_fingerprint

_CHUNK_BYTES = 2**26
Signatures = dict[str, str | None]  # by the file's name within a folder


@dataclass(frozen=True)
class InputFiles:
    """The files that the driver sees at each local path in the settings that a role needs."""

    by_setting: dict[str, tuple[Path, Signatures]]

    @classmethod
    def of(cls, config: Config, role: str) -> Self:
        needs = {
            "rewards.": role == "scorer",
            "algorithm.teacher": role == ("scorer" if config.scorer_has_teacher else "learner"),
        }
        unused = tuple(name for name, needed in needs.items() if not needed)
        found = {}
        for dotted, path in input_paths(config):
            if has_mark(dotted, Mark.RUN, Mark.TEMPLATE) and not dotted.startswith(unused):
                folder = path if path.is_dir() else path.parent
                files = {str(file.relative_to(folder)): _signature(file) for file in _needed(path)}
                found[dotted] = folder, files
        return cls(found)

    def localize(self, config: Config, services: Services) -> Config:
        """Download what this node lacks or has a different version of, and point `config` at it."""
        for dotted, (folder, files) in self.by_setting.items():
            if any(_signature(folder / name) != wanted for name, wanted in files.items()):
                fetch = partial(_download, services, dotted, folder, files)
                copy = cached_folder((folder, files), fetch)
                *parents, key = dotted.split(".")
                owner: Any = reduce(_child, parents, config)
                setattr(owner, key, getattr(owner, key).replace(str(folder), str(copy), 1))
        return config


@dataclass(frozen=True)
class DriverFile:
    """A file that the driver sees, such as a checkpoint's."""

    path: Path
    signature: str | None

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(path, _signature(path))

    def localize(self, services: Services, scratch: Path) -> Path:
        """The file itself if this node has it, and otherwise a copy in `scratch`."""
        if _signature(self.path) == self.signature:
            return self.path
        files = {self.path.name: self.signature}
        _download(services, "the checkpoint", self.path.parent, files, scratch)
        return scratch / self.path.name


def _needed(path: Path) -> list[Path]:
    files = [path, *(file for name in (".", *SUBFOLDERS) for file in (path / name).glob("*"))]
    return sorted(file for file in files if file.is_file() and is_needed(file.name))


def _signature(path: Path) -> str | None:
    """None if the file cannot be read."""
    try:
        return file_fingerprint(path) if path.is_file() else None
    except OSError:
        return None


def _download(services: Services, what: str, folder: Path, files: Signatures, target: Path) -> None:
    for name, signature in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (target / name).open("wb") as file:
            while chunk := services.call(FileServer.read, folder / name, file.tell(), _CHUNK_BYTES):
                file.write(chunk)
        if _signature(target / name) != signature:
            raise InputError(f"since the run began, {what}'s {name} has other content; restore it")


def _child(node: Any, key: str) -> Any:
    return node[int(key)] if key.isdecimal() else getattr(node, key)
