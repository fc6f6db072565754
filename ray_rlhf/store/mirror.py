"""A run at a URI works in a local folder, which is uploaded at each checkpoint."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from ray_rlhf.core.storage import Remote
from ray_rlhf.store.checkpoints import MANIFEST
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.finished import RESULT_MARKERS
from ray_rlhf.store.locks import LOCK, Lease
from ray_rlhf.store.parts import PARTS, Part, download, parts_among, upload_part

_GROWS = re.compile(r"[^/]+\.jsonl|(logs|tensorboard)/.+")  # these change only at their ends
_RESENT = 0.1  # how much an upload may send again to keep small files whole, as a share of the rest
_END_BYTES = 4096
_UNSENT = ".unsent"  # a local file while an upload is unfinished; it lists what had been uploaded
_WRITER = ".writer"  # a remote file with the token of the working copy that last changed the run


class _Version(NamedTuple):
    size: int
    changed: int  # in nanoseconds
    inode: int


def _is_marker(name: str) -> bool:
    """Whether the file marks its folder as complete."""
    return Path(name).name in (MANIFEST, *RESULT_MARKERS.values())


class Mirror:
    def __init__(self, remote: Remote, lease: Lease, path: Path) -> None:
        self.remote, self.lease, self.path = remote, lease, path
        self.uploaded: dict[str, _Version] = {}
        self.ends: dict[str, bytes] = {}  # the last bytes of each growing file, as uploaded
        self.parts = parts_among([])
        self.is_writer = False

    def recover(self, say: Callable[[str], None]) -> None:
        """Finish an earlier driver's upload. If the remote run has changed since, keep both."""
        if not (self.path / _UNSENT).exists():
            return
        listed = json.loads((self.path / _UNSENT).read_bytes())
        with self.remote.errors_as_bad_input():
            stored = self.remote.entries(recursive=True)
            is_intact = listed.keys() & self._files().keys() <= stored.keys()
            if is_intact and self._last_writer() == self.lease.token:
                say(f"Finishing an earlier upload to {self.remote.uri}")
                self.uploaded = {name: _Version(*version) for name, version in listed.items()}
                self.parts = parts_among(stored)
                self.push(deleting=False, whole=True)
                return
            aside = Path(mkdtemp(prefix=f"{self.path.name}-unsent-", dir=self.path.parent))
            for path in list(self.path.glob("[!.]*")):
                path.rename(aside / path.name)
        say(f"{self.remote.uri} has changed since an upload failed; the local copy is in {aside}")

    def pull(self, names: Collection[str]) -> None:
        """Download these files and folders. Under previous/, only the folders' names are needed."""
        self.clear()
        self.uploaded, self.ends = {}, {}
        with self.remote.errors_as_bad_input():
            stored = self._stored([*names, PARTS])
            self.parts = parts_among(stored)
            for name in stored:
                if PARTS not in Path(name).parts:
                    download(self.remote, name, self.parts[name], self.path)
            for name in self.remote.entries("previous"):
                (self.path / name).mkdir(parents=True)
        for name, version in self._files().items():
            self._note(name, version)

    def push(self, deleting: bool = True, whole: bool = False) -> None:
        """Markers are uploaded last and deleted first, so a crash leaves no false marker.

        Of a large file that has grown, only the new part is sent, unless all must be `whole`.
        """
        files = self._files()
        # The folder was wiped, which must not delete the remote files.
        if not (self.path / LOCK).exists():
            raise OSError(f"its working copy in {self.path} was deleted")
        changed = {name: now for name, now in files.items() if now != self.uploaded.get(name)}
        if changed:
            with suppress(OSError):  # a full disk must not prevent the upload
                write_atomically(self.path / _UNSENT, json.dumps(self.uploaded).encode())
        self.lease.confirm()
        if changed and not self.is_writer:
            with self.remote.write(_WRITER) as file:
                file.write(self.lease.token.encode())
            self.is_writer = True
        in_parts = set() if whole else self._too_large_to_resend(changed)
        for name in sorted(files, key=lambda name: (_is_marker(name), name != "config.yaml")):
            try:
                if name in changed:
                    self._send(name, files[name], whole=name not in in_parts)
                elif whole and self.parts[name]:
                    self._upload_whole(name)
            except FileNotFoundError:
                if not name.startswith(("logs/", "tensorboard/")):  # a tracker may move its files
                    raise
        gone = self.uploaded.keys() - files.keys() if deleting else ()
        for name in sorted(gone, key=lambda name: (name == "config.yaml", not _is_marker(name))):
            self.remote.delete(name)
            self._delete_parts(name)
            del self.uploaded[name]
        (self.path / _UNSENT).unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete the local copy, apart from its locks."""
        (self.path / _UNSENT).unlink(missing_ok=True)
        for path in self.path.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _last_writer(self) -> str | None:
        with suppress(FileNotFoundError), self.remote.read(_WRITER) as file:
            return file.read().decode(errors="replace")
        return None

    def _too_large_to_resend(self, changed: dict[str, _Version]) -> set[str]:
        grown = {name for name in changed if name in self.ends and name in self.uploaded}
        allowance = _RESENT * sum(changed[name].size for name in changed.keys() - grown)
        for name in sorted(grown, key=lambda name: changed[name].size):
            if (allowance := allowance - changed[name].size) >= 0:
                grown.remove(name)
        return grown

    def _send(self, name: str, now: _Version, whole: bool) -> None:
        if self.parts[name] or not whole:
            self._add_part(name, now)
        if whole:
            self._upload_whole(name)
        self._note(name, now)

    def _add_part(self, name: str, now: _Version) -> None:
        number = self.parts[name][-1].number + 1 if self.parts[name] else 1
        self.parts[name].append(part := Part(name, number, self._unchanged_bytes(name, now)))
        upload_part(self.remote, part, self.path)

    def _unchanged_bytes(self, name: str, now: _Version) -> int:
        """How much of the file's start is as it was uploaded."""
        before = self.uploaded.get(name)
        if not before or name not in self.ends or before.inode != now.inode:
            return 0
        if now.size < before.size:  # the run went back to a checkpoint
            return now.size
        return before.size if self._end(name, before.size) == self.ends[name] else 0

    def _upload_whole(self, name: str) -> None:
        """Its parts must be up to date, since they apply until they are deleted."""
        self.remote.upload(name, self.path)
        self._delete_parts(name)

    def _delete_parts(self, name: str) -> None:
        while parts := self.parts[name]:
            self.remote.delete(parts[0].name)
            del parts[0]

    def _note(self, name: str, version: _Version) -> None:
        if _GROWS.fullmatch(name):
            self.ends[name] = self._end(name, version.size)
        self.uploaded[name] = version

    def _end(self, name: str, size: int) -> bytes:
        with (self.path / name).open("rb") as file:
            return os.pread(file.fileno(), min(size, _END_BYTES), max(size - _END_BYTES, 0))

    def _stored(self, names: Collection[str]) -> list[str]:
        """The remote files that have these names, or are in folders that do."""
        files: list[str] = []
        for top, info in self.remote.entries().items():
            if top in names:
                found = {top: info} if info.is_file else self.remote.entries(top, True)
                files += [name for name, info in found.items() if info.is_file]
        return files

    def _files(self) -> dict[str, _Version]:
        files = {}
        for path in self.path.rglob("*"):
            name = str(path.relative_to(self.path))
            with suppress(FileNotFoundError):
                if "/." not in f"/{name}" and path.is_file():
                    stat = path.stat()
                    files[name] = _Version(stat.st_size, stat.st_mtime_ns, stat.st_ino)
        return files
