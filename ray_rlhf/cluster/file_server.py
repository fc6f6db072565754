"""Reading the driver's files for workers on other nodes, so that the nodes need no shared disk."""

from pathlib import Path

from ray_rlhf.data.disk_dataset import read_lines


class FileServer:
    def read_lines(self, path: Path, offsets: list[int]) -> list[bytes]:
        return read_lines(path, offsets)

    def read(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
