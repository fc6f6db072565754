"""Paths and URIs such as s3://bucket/run. An argument called `uri` may be either."""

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

RESULTS = ("adapter", "model")  # with a run's top-level files, all that loading it needs
PUBLISHED_START = "loftq_init"  # the folder of a LoftQ model's adapter
SUBFOLDERS = (*RESULTS, PUBLISHED_START)


def is_uri(uri: str) -> bool:
    return "://" in uri


def join_path(uri: str, name: str) -> str:
    path, mark, query = uri.partition("?") if is_uri(uri) else (uri, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def parent(uri: str) -> str:
    path, mark, query = uri.partition("?") if is_uri(uri) else (uri, "", "")
    return f"{posixpath.dirname(path.rstrip('/'))}{mark}{query}"


class Remote:
    """The files under a URI."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        if "@" in urlsplit(uri).netloc and uri.startswith("s3:"):
            raise InputError(
                "a URI is stored with the run, so it must hold no credentials; set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self.uri = uri
        with self.errors_as_bad_input():
            self.system, root = fs.FileSystem.from_uri(uri)
        self.root = root.rstrip("/")

    @contextmanager
    def errors_as_bad_input(self) -> Iterator[None]:
        """Report a failure in the block as bad input."""
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use {self.uri}: {first_line(error)}") from None

    def entries(self, folder: str = "", recursive: bool = False) -> dict[str, Any]:
        from pyarrow import fs

        selector = fs.FileSelector(f"{self.root}/{folder}".rstrip("/"), True, recursive)
        found = self.system.get_file_info(selector)
        return {info.path.removeprefix(f"{self.root}/"): info for info in found}

    def read(self, name: str) -> IO[bytes]:
        return self.system.open_input_stream(f"{self.root}/{name}", compression=None)

    def write(self, name: str) -> IO[bytes]:
        if self.system.type_name not in ("s3", "gcs"):  # object stores have no folders
            self.system.create_dir(posixpath.dirname(f"{self.root}/{name}"))
        return self.system.open_output_stream(f"{self.root}/{name}", compression=None)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.system.delete_file(f"{self.root}/{name}")

    def upload(self, name: str, folder: Path) -> None:
        with (folder / name).open("rb") as source, self.write(name) as target:
            shutil.copyfileobj(source, target, 2**24)

    def download(self, name: str, folder: Path) -> None:
        if ".." in Path(name).parts:
            raise OSError(f"the name {name} leads out of its folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self.read(name) as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target, 2**24)


def local_path(uri: str) -> str:
    """A run, model or adapter as a local folder. A URI is downloaded into the cache first."""
    if not is_uri(uri):
        return uri
    remote = Remote(uri)
    with remote.errors_as_bad_input():
        found = {name: i for part in ("", *SUBFOLDERS) for name, i in remote.entries(part).items()}
        files = {
            name: (info.size, info.mtime_ns)
            for name, info in sorted(found.items())
            if info.is_file and is_needed(name)
        }

        def fill(folder: Path) -> None:
            for name in files:
                remote.download(name, folder)

        return str(cached_folder((uri, files), fill))


def is_needed(name: str) -> bool:
    """Whether loading a run or a model needs this file of it."""
    unused = ("samples.jsonl", "eval_scores.jsonl", ".bin")
    return not name.startswith(".") and not name.endswith(unused)


def cached_folder(key: object, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` fills once for each key. It appears only when it is complete."""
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
