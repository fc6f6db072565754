"""A place is a local path, or an address such as s3://bucket/run."""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.parse import urlsplit

from ray_rlhf.errors import InputError, first_line

RESULTS = ("adapter", "model")  # beside a run's own files, all that its readers need
PUBLISHED_START = "loftq_init"  # the folder of a LoftQ model's adapter
SUBFOLDERS = (*RESULTS, PUBLISHED_START)


def is_address(place: str) -> bool:
    return "://" in place


def joined(place: str, name: str) -> str:
    path, mark, query = place.partition("?") if is_address(place) else (place, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def parent(place: str) -> str:
    path, mark, query = place.partition("?") if is_address(place) else (place, "", "")
    return f"{posixpath.dirname(path.rstrip('/'))}{mark}{query}"


class Remote:
    """The files under an address."""

    def __init__(self, address: str) -> None:
        from pyarrow import fs

        if "@" in urlsplit(address).netloc and address.startswith("s3:"):
            raise InputError(
                "an address is stored with the run, so it must hold no credentials; set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self.address = address
        with self.opening():
            self.system, root = fs.FileSystem.from_uri(address)
        self.root = root.rstrip("/")

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Report a failure in the block as bad input."""
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use {self.address}: {first_line(error)}") from None

    def entries(self, folder: str = "", recursive: bool = False) -> dict[str, Any]:
        from pyarrow import fs

        selector = fs.FileSelector(f"{self.root}/{folder}".rstrip("/"), True, recursive)
        found = self.system.get_file_info(selector)
        return {info.path.removeprefix(f"{self.root}/"): info for info in found}

    def read(self, name: str) -> IO[bytes]:
        return self.system.open_input_stream(f"{self.root}/{name}", compression=None)

    def write(self, name: str) -> IO[bytes]:
        if self.system.type_name not in ("s3", "gcs"):  # which have no folders to make
            self.system.create_dir(posixpath.dirname(f"{self.root}/{name}"))
        return self.system.open_output_stream(f"{self.root}/{name}", compression=None)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.system.delete_file(f"{self.root}/{name}")

    def download(self, name: str, folder: Path) -> None:
        if ".." in Path(name).parts:
            raise OSError(f"the name {name} leads out of its folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self.read(name) as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target, 2**24)


def fetched(place: str) -> str:
    """A run, a model or an adapter on this machine: for an address, a copy in the cache."""
    if not is_address(place):
        return place
    remote = Remote(place)
    with remote.opening():
        found = {name: i for part in ("", *SUBFOLDERS) for name, i in remote.entries(part).items()}
        files = {
            name: (info.size, info.mtime_ns)
            for name, info in sorted(found.items())
            if info.is_file and is_needed(name)
        }

        def fill(folder: Path) -> None:
            for name in files:
                remote.download(name, folder)

        return str(cached((place, files), fill))


def is_needed(name: str) -> bool:
    """Whether a file matters to those who load the run or the model that it belongs to."""
    return not name.startswith(".") and not name.endswith(("samples.jsonl", ".bin"))


def cached(key: object, fill: Callable[[Path], None]) -> Path:
    """A folder that is filled once for each key, and appears only when it is whole."""
    folder = cache_folder(key)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            fill(partial)
            with suppress(OSError):  # another worker was quicker
                partial.rename(folder)
    return folder


def cache_folder(key: object) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "ray-rlhf", hashlib.sha256(ascii(key).encode()).hexdigest()[:24])
