"""An `output_dir`, local or remote, which one driver locks at a time."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ray_rlhf.config.paths import resolve_output_dir
from ray_rlhf.core.errors import InputError, RunError, first_line
from ray_rlhf.core.storage import Remote, cache_folder, is_uri
from ray_rlhf.store import locks
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.mirror import Mirror

T = TypeVar("T")
REPORT = "report.html"
_RETRY_SECONDS = 2


class OutputFolder:
    """`uri` is the path or URI that the user gave, and `path` the local folder to work in."""

    contents: tuple[str, ...]  # the files and folders in it that are ours

    def __init__(self, output_dir: str) -> None:
        self.uri = resolve_output_dir(output_dir)
        self.path = cache_folder(self.uri) if is_uri(self.uri) else Path(self.uri)
        self.name = Path(self.uri.partition("?")[0] if is_uri(self.uri) else self.uri).name
        self.logs = self.path / "logs"
        self.tokens_path = self.path / ".tokens"  # the tokenised data, deleted when the work ends
        self._mirror: Mirror | None = None
        self._say: Callable[[str], None] = print
        self._wait_seconds = 0.0  # for room on a full disk

    @contextmanager
    def locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """Lock the folder for this driver, and download it if it is remote."""
        self._say = say
        with ExitStack() as stack:
            with self._writing(InputError):
                self.path.mkdir(parents=True, exist_ok=True)
                token = stack.enter_context(locks.locked(self.path, self.uri, say))
            if is_uri(self.uri):
                lease = locks.Lease(Remote(self.uri, say), token)
                stack.enter_context(lease.held(say))
                self._mirror = Mirror(lease.remote, lease, self.path)
                self._mirror.recover(say)
                self._mirror.pull(self.contents)
                stack.push(partial(self._leave, self._mirror))
            yield

    def save_report(self, render: Callable[[], bytes], say: Callable[[str], None]) -> None:
        """An error here is only reported, so that it cannot fail a run or a sweep."""
        try:
            with self._writing():
                write_atomically(self.path / REPORT, render())
                self._upload()
        except Exception as error:
            say(f"The report could not be written: {first_line(error)}")

    def _present(self) -> list[Path]:
        return [self.path / name for name in self.contents if (self.path / name).exists()]

    def _upload(self, whole: bool = False) -> None:
        if self._mirror:
            self._mirror.push(whole=whole)

    def _leave(self, mirror: Mirror, error: type[BaseException] | None, *_: object) -> None:
        """Only logs are left to upload, unless the run failed. Ctrl-C does not wait for that."""
        mirror.remote.stop_retrying()
        if error is not KeyboardInterrupt:
            with suppress(OSError, RunError):
                mirror.push(deleting=False, whole=True)
                mirror.clear()

    def _with_room(self, write: Callable[[], T]) -> T:
        """Call `write` again for as long as the disk is full, up to a limit."""
        deadline, told = time.monotonic() + self._wait_seconds, False
        while True:
            try:
                return write()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or time.monotonic() > deadline:
                    raise
            with suppress(OSError):  # the terminal's output may go to the same disk
                if not told:
                    told = True
                    self._say(f"The disk of {self.path} is full; the run waits for room on it")
            time.sleep(_RETRY_SECONDS)

    @contextmanager
    def _writing(self, kind: type[RunError] = RunError) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise kind(f"output_dir: cannot write to {self.uri}: {cause}") from None
