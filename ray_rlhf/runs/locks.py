"""Keeping two live runs out of one folder. No lock outlasts the process that holds it."""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from ray_rlhf.errors import InputError, RunError
from ray_rlhf.storage import Remote

LOCK, _WORKERS, _LEASE = ".lock", ".workers", ".lease"
DYING_SECONDS = 10.0  # a killed driver keeps its lock until its memory is freed
WORKERS_SECONDS = 60.0
HEARTBEAT_SECONDS = 4.0
_BEATS_MISSED = 5
_worker_locks: list[int] = []


@contextmanager
def locked(folder: Path, uri: str, say: Callable[[str], None]) -> Iterator[str]:
    """Lock a local folder. Yields a token that is always the same for this folder."""
    with (folder / LOCK).open("a+", encoding="utf-8") as file:
        free = _acquire(file, DYING_SECONDS)
        file.seek(0)
        token, _, holder = file.read().partition("\n")
        if not free:
            raise _in_use(uri, holder)
        token = token or secrets.token_hex(8)
        file.truncate(0)
        print(token, _this_process(), sep="\n", end="", file=file, flush=True)
        _wait_for_workers(folder, say)
        yield token


def register_worker(folder: Path) -> None:
    """Make a later run in this folder wait, until this worker ends or takes another run."""
    while _worker_locks:
        os.close(_worker_locks.pop())
    with suppress(OSError):
        _worker_locks.append(os.open(folder / _WORKERS, os.O_RDONLY))
        fcntl.lockf(_worker_locks[0], fcntl.LOCK_SH | fcntl.LOCK_NB)


def _wait_for_workers(folder: Path, say: Callable[[str], None]) -> None:
    """An earlier run's workers write no files, but they may still hold GPU memory."""
    with (folder / _WORKERS).open("a") as file:
        if not _acquire(file, 1):
            say("Waiting for the workers of an earlier run to end")
            _acquire(file, WORKERS_SECONDS)


def _acquire(file: IO[str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which a fork does not inherit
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
    return InputError(
        f"output_dir: a live run ({holder}) is using {uri}; stop it, or choose another folder"
    )
