"""A run at a URI works in a local folder, which is uploaded at each checkpoint."""

import shutil
from collections.abc import Collection
from pathlib import Path

from ray_rlhf.runs.checkpoints import MANIFEST
from ray_rlhf.runs.finished import RESULT_MARKERS
from ray_rlhf.runs.locks import LOCK, Lease
from ray_rlhf.storage import Remote


def _is_marker(name: str) -> bool:
    """Whether the file marks its folder as complete."""
    return Path(name).name in (MANIFEST, *RESULT_MARKERS.values())


class Mirror:
    def __init__(self, remote: Remote, lease: Lease, path: Path) -> None:
        self.remote, self.lease, self.path = remote, lease, path
        self.uploaded: dict[str, tuple[int, int]] = {}

    def pull(self, names: Collection[str]) -> None:
        """Download these files and folders. Under previous/, only the folders' names are needed."""
        self.clear()
        with self.remote.errors_as_bad_input():
            for top, info in self.remote.entries().items():
                if top in names:
                    found = {top: info} if info.is_file else self.remote.entries(top, True)
                    for name in (name for name, info in found.items() if info.is_file):
                        self.remote.download(name, self.path)
            for name in self.remote.entries("previous"):
                (self.path / name).mkdir(parents=True)
        self.uploaded = self._files()

    def push(self, deleting: bool = True) -> None:
        """Markers are uploaded last and deleted first, so a crash leaves no false marker."""
        self.lease.confirm()
        files = self._files()
        # The folder was wiped, which must not delete the remote files.
        if not (self.path / LOCK).exists():
            raise OSError(f"its working copy in {self.path} was deleted")
        for name in sorted(files, key=lambda name: (_is_marker(name), name != "config.yaml")):
            if files[name] != self.uploaded.get(name):
                self.remote.upload(name, self.path)
                self.uploaded[name] = files[name]
        gone = self.uploaded.keys() - files.keys() if deleting else ()
        for name in sorted(gone, key=lambda name: (name == "config.yaml", not _is_marker(name))):
            self.remote.delete(name)
            del self.uploaded[name]

    def clear(self) -> None:
        """Delete the local copy, apart from its locks."""
        for path in self.path.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _files(self) -> dict[str, tuple[int, int]]:
        named = {str(path.relative_to(self.path)): path for path in self.path.rglob("*")}
        shown = {name: path for name, path in named.items() if "/." not in f"/{name}"}
        stats = {name: path.stat() for name, path in shown.items() if path.is_file()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
