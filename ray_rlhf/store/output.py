"""An `output_dir`, on a disk or behind an address, which one live driver holds at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ray_rlhf.config.paths import output_place
from ray_rlhf.errors import InputError, RunError, first_line
from ray_rlhf.places import Remote, cache_folder, is_address
from ray_rlhf.store import locks
from ray_rlhf.store.files import write_whole
from ray_rlhf.store.mirror import Mirror

REPORT = "report.html"


class Output:
    contents: tuple[str, ...]  # the files and folders in it that are ours

    def __init__(self, output_dir: str) -> None:
        self.place = output_place(output_dir)
        self.path = cache_folder(self.place) if is_address(self.place) else Path(self.place)
        self.name = Path(
            self.place.partition("?")[0] if is_address(self.place) else self.place
        ).name
        self.logs = self.path / "logs"
        self.spool = self.path / ".tokens"  # where the data is read from, while the work lasts
        self._mirror: Mirror | None = None

    @contextmanager
    def held(self, say: Callable[[str], None]) -> Iterator[None]:
        """For this driver alone."""
        with ExitStack() as stack:
            with self._writing(InputError):
                self.path.mkdir(parents=True, exist_ok=True)
                token = stack.enter_context(locks.locked(self.path, self.place, say))
            if is_address(self.place):
                lease = locks.Lease(Remote(self.place), token)
                stack.enter_context(lease.held(say))
                self._mirror = Mirror(lease.remote, lease, self.path)
                self._mirror.pull(self.contents)
                stack.callback(self._leave, self._mirror)
            yield

    def keep_report(self, page: bytes) -> None:
        with self._writing():
            write_whole(self.path / REPORT, page)
            self._upload()

    def _present(self) -> list[Path]:
        return [self.path / name for name in self.contents if (self.path / name).exists()]

    def _upload(self) -> None:
        if self._mirror:
            self._mirror.push()

    def _leave(self, mirror: Mirror) -> None:
        with suppress(OSError, RunError):  # only logs, or else the run has failed for this already
            mirror.push(deleting=False)
            mirror.clear()

    @contextmanager
    def _writing(self, kind: type[RunError] = RunError) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise kind(f"output_dir: cannot write to {self.place}: {cause}") from None
