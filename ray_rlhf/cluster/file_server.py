"""Reading the driver's files for workers on other nodes, so that the nodes need no shared disk."""

from pathlib import Path


class FileServer:
    def read(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
