"""Paths and URIs such as s3://bucket/run. An argument called `uri` may be either."""

import hashlib
import io
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.retrying import Outage, Service, raise_if_passing
from ray_rlhf.core.waiting import waiting

T = TypeVar("T")

RESULTS = ("adapter", "model")  # with a run's top-level files, all that loading it needs
PUBLISHED_START = "loftq_init"  # the folder of a LoftQ model's adapter
SUBFOLDERS = (*RESULTS, PUBLISHED_START)
_PIECE = 2**24
_PASSING = re.compile(
    r"(?:AWS Error |google::cloud::Status\()"
    r"(SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|NO_SUCH_UPLOAD"
    r"|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|INTERNAL)\b"
)
_reached: set[str] = set()  # no connection to any other store means a wrong address, not an outage


def is_uri(uri: str) -> bool:
    return "://" in uri


def join_path(uri: str, name: str) -> str:
    path, mark, query = uri.partition("?") if is_uri(uri) else (uri, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def parent(uri: str) -> str:
    path, mark, query = uri.partition("?") if is_uri(uri) else (uri, "", "")
    return f"{posixpath.dirname(path.rstrip('/'))}{mark}{query}"


class Remote:
    """The files under a URI. Each operation is repeated until an outage passes."""

    def __init__(self, uri: str, say: Callable[[str], None] = notices.post) -> None:
        from pyarrow import fs

        if "@" in urlsplit(uri).netloc and uri.startswith("s3:"):
            raise InputError(
                "a URI is stored with the run, so it must hold no credentials; set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self.uri, self.store = uri, urlsplit(uri)._replace(path="").geturl()
        self.service = Service(f"The store of {uri}", say=say)
        # Called before a change is repeated, since the run may have been taken over meanwhile.
        self.confirm_owner: Callable[[], None] = lambda: None
        with self.errors_as_bad_input():
            self.system, root = self._retried(lambda: fs.FileSystem.from_uri(uri))
        self.root = root.rstrip("/")

    def stop_retrying(self) -> None:
        """For what is repeated anyway, or must not hold up quitting."""
        self.service.abandon()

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
        found = self._retried(lambda: self.system.get_file_info(selector))
        _reached.add(self.store)
        return {info.path.removeprefix(f"{self.root}/"): info for info in found}

    def read(self, name: str) -> IO[bytes]:
        """The whole file, in memory."""
        self._fetch(name, content := io.BytesIO())
        content.seek(0)
        return content

    @contextmanager
    def write(self, name: str) -> Iterator[IO[bytes]]:
        """The file is sent when the block ends, and not at all after an error in it."""
        with SpooledTemporaryFile(_PIECE) as content:
            yield content
            self._send(name, content)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda: self.system.delete_file(f"{self.root}/{name}"))

    def upload(self, name: str, folder: Path) -> None:
        with (folder / name).open("rb") as source:
            self._send(name, source)

    def download(self, name: str, folder: Path) -> None:
        if ".." in Path(name).parts:
            raise OSError(f"the name {name} leads out of its folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as target:
            self._fetch(name, target)

    def _fetch(self, name: str, target: IO[bytes]) -> None:
        def fetch() -> None:
            target.seek(0)
            target.truncate()
            with self.system.open_input_stream(f"{self.root}/{name}", compression=None) as source:
                shutil.copyfileobj(source, target, _PIECE)

        self._retried(fetch)

    def _send(self, name: str, source: IO[bytes]) -> None:
        def send() -> None:
            source.seek(0)
            if self.system.type_name not in ("s3", "gcs"):  # object stores have no folders
                self.system.create_dir(posixpath.dirname(f"{self.root}/{name}"))
            with self.system.open_output_stream(f"{self.root}/{name}", compression=None) as target:
                while piece := source.read(_PIECE):
                    target.write(piece)
                    target.flush()  # or S3's client queues in memory all that it has yet to send

        self._change(send)
        _reached.add(self.store)

    def _change(self, operation: Callable[[], None]) -> None:
        attempts = count()

        def attempt() -> None:
            if next(attempts):
                self.confirm_owner()
            operation()

        self._retried(attempt)

    def _retried(self, operation: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return operation()
            except OSError as error:
                self._raise_if_passing(str(error))
                raise

        try:
            return self.service.call(attempt)
        except Outage as outage:
            raise OSError(str(outage.__context__)) from None

    def _raise_if_passing(self, message: str) -> None:
        """pyarrow gives the store's error only as text, after a few quick retries of its own."""
        if found := re.search(r"AWS Error UNKNOWN \(HTTP status (\d+)\)", message):
            raise_if_passing(int(found[1]), {})
        elif found := _PASSING.search(message):
            raise Outage(found[1])
        elif "NETWORK_CONNECTION" in message and self.store in _reached:
            raise Outage("no connection")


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
            with waiting("Fetching files into the cache"):
                fill(partial)
            with suppress(OSError):  # another worker was quicker
                partial.rename(folder)
    return folder


def cache_folder(key: object) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "ray-rlhf", hashlib.sha256(ascii(key).encode()).hexdigest()[:24])
