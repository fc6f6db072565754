"""A run behind an address works in a local folder, which is uploaded at each checkpoint."""

import shutil
from collections.abc import Collection
from pathlib import Path

from ray_rlhf.config.runs import RESULT_MARKS
from ray_rlhf.places import Remote
from ray_rlhf.store.checkpoints import MANIFEST
from ray_rlhf.store.locks import LOCK, Lease


def _is_mark(name: str) -> bool:
    """Whether a file says that its folder is whole."""
    return Path(name).name in (MANIFEST, *RESULT_MARKS.values())


class Mirror:
    def __init__(self, remote: Remote, lease: Lease, path: Path) -> None:
        self.remote, self.lease, self.path = remote, lease, path
        self.uploaded: dict[str, tuple[int, int]] = {}

    def pull(self, names: Collection[str]) -> None:
        """Fetch these files and folders. Of the earlier runs, only their numbers are needed."""
        self.clear()
        with self.remote.opening():
            for top, info in self.remote.entries().items():
                if top in names:
                    found = {top: info} if info.is_file else self.remote.entries(top, True)
                    for name in (name for name, info in found.items() if info.is_file):
                        self.remote.download(name, self.path)
            for name in self.remote.entries("previous"):
                (self.path / name).mkdir(parents=True)
        self.uploaded = self._files()

    def push(self, deleting: bool = True) -> None:
        """In such an order that a crash leaves nothing marked as whole that is not."""
        self.lease.confirm()
        files = self._files()
        if not (self.path / LOCK).exists():  # and what went with it must not be deleted there too
            raise OSError(f"its working copy in {self.path} was deleted")
        for name in sorted(files, key=lambda name: (_is_mark(name), name != "config.yaml")):
            if files[name] != self.uploaded.get(name):
                with (self.path / name).open("rb") as source, self.remote.write(name) as target:
                    shutil.copyfileobj(source, target, 2**24)
                self.uploaded[name] = files[name]
        gone = self.uploaded.keys() - files.keys() if deleting else ()
        for name in sorted(gone, key=lambda name: (name == "config.yaml", not _is_mark(name))):
            self.remote.delete(name)
            del self.uploaded[name]

    def clear(self) -> None:
        """All but the locks."""
        for path in self.path.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _files(self) -> dict[str, tuple[int, int]]:
        named = {str(path.relative_to(self.path)): path for path in self.path.rglob("*")}
        shown = {name: path for name, path in named.items() if "/." not in f"/{name}"}
        stats = {name: path.stat() for name, path in shown.items() if path.is_file()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
