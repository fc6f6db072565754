"""Keeping two live runs out of one folder. No lock outlasts the process that holds it."""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.storage import Remote

LOCK, _WORKERS, _LEASE = ".lock", ".workers", ".lease"
DYING_SECONDS = 10.0  # a killed driver keeps its lock until its memory is freed
WORKERS_SECONDS = 60.0
HEARTBEAT_SECONDS = 4.0
_BEATS_MISSED = 5
_open: set[int] = set()  # the descriptors of this process's lock files
_as_worker = ExitStack()


@contextmanager
def locked(folder: Path, uri: str, say: Callable[[str], None]) -> Iterator[str]:
    """Lock a local folder. Yields a token that is always the same for this folder."""
    with _lock_file(folder / LOCK, os.O_RDWR | os.O_CREAT) as lock:
        free = _acquire(lock, DYING_SECONDS)
        token, _, holder = os.pread(lock, 1024, 0).decode(errors="replace").partition("\n")
        if not free:
            raise _in_use(uri, holder)
        token = token or secrets.token_hex(8)
        os.ftruncate(lock, 0)
        os.write(lock, f"{token}\n{_this_process()}".encode())
        _wait_for_workers(folder, say)
        yield token


def register_worker(folder: Path) -> None:
    """Make a later run in this folder wait, until this worker ends or takes another run."""
    _as_worker.close()
    with suppress(OSError):
        lock = _as_worker.enter_context(_lock_file(folder / _WORKERS, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _wait_for_workers(folder: Path, say: Callable[[str], None]) -> None:
    """An earlier run's workers write no files, but they may still hold GPU memory."""
    with _lock_file(folder / _WORKERS, os.O_WRONLY | os.O_CREAT) as lock:
        if not _acquire(lock, 1):
            say("Waiting for the workers of an earlier run to end")
            _acquire(lock, WORKERS_SECONDS)


@contextmanager
def _lock_file(path: Path, flags: int) -> Iterator[int]:
    _open.add(lock := os.open(path, flags, 0o666))
    try:
        yield lock
    finally:
        _open.discard(lock)
        os.close(lock)


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them if the parent were killed."""
    for lock in _open:
        with open(os.devnull) as null:  # noqa: PTH123
            os.dup2(null.fileno(), lock, inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _acquire(lock: int, seconds: float) -> bool:
    """With `flock`, since `lockf` lets go once any code in this process has read the file."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError, PermissionError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


class Lease:
    """A lock in an object store. Its holder shows that it is alive by rewriting a file."""

    def __init__(self, remote: Remote, token: str) -> None:
        """A lease with our own `token` is a dead run's, because we hold that run's local lock."""
        self.remote, self.token = remote, token
        self.busy = threading.Lock()  # some file systems show a file that is half written
        self.once = Remote(remote.uri)  # a beat that fails is not repeated, as another follows
        self.once.stop_retrying()

    @contextmanager
    def held(self, say: Callable[[str], None]) -> Iterator[None]:
        with self.remote.errors_as_bad_input():
            self._wait_for_holder(say)
            self._write(0, self.remote)
        self.remote.confirm_owner = lambda: self.confirm(self.once)
        done = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=[done], daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()
            with suppress(OSError, RunError):
                self.confirm(self.once)
                self.once.delete(_LEASE)

    def confirm(self, remote: Remote | None = None) -> None:
        """Raise if another run has the lease, as it may after this one stalled for long."""
        if self._read(remote or self.remote).get("token") != self.token:
            raise RunError(f"another run has taken {self.remote.uri} over")

    def _wait_for_holder(self, say: Callable[[str], None]) -> None:
        if not (first := self._read(self.remote)) or first["token"] == self.token:
            return
        say(f"Waiting to see whether the run of {first['holder']} still lives")
        for _ in range(_BEATS_MISSED):
            time.sleep(HEARTBEAT_SECONDS)
            if not (lease := self._read(self.remote)):
                return
            if lease != first:
                raise _in_use(self.remote.uri, lease["holder"])

    def _beat(self, done: threading.Event) -> None:
        for beat in count(1):
            if done.wait(HEARTBEAT_SECONDS):
                return
            with suppress(OSError, RunError):  # the next upload reports either
                self.confirm(self.once)
                self._write(beat, self.once)

    def _read(self, remote: Remote) -> dict[str, str]:
        with self.busy, suppress(FileNotFoundError, ValueError), remote.read(_LEASE) as file:
            return json.loads(file.read())
        return {}

    def _write(self, beat: int, remote: Remote) -> None:
        lease = {"token": self.token, "holder": _this_process(), "beat": beat}
        with self.busy, remote.write(_LEASE) as file:
            file.write(json.dumps(lease).encode())


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _in_use(uri: str, holder: str) -> InputError:
    advice = "close the Trainer that is open" if holder == _this_process() else "stop it"
    return InputError(
        f"output_dir: a live run ({holder}) is using {uri}; {advice}, or choose another folder"
    )
