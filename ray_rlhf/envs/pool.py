"""The sampler's handle on its worker processes: starting them, calling them and killing them."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import cloudpickle
import psutil

from ray_rlhf.config import user_modules
from ray_rlhf.config.env import AgentCommand, EnvSettings
from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.user_code import is_users
from ray_rlhf.core import notices
from ray_rlhf.core.errors import EpisodeError, InputError, RunError, first_line
from ray_rlhf.envs.fork_server import kill_tree
from ray_rlhf.envs.sandbox.runner import CORES
from ray_rlhf.envs.worker import DUMP_STACK, UNTIMED

_IMPORT_SECONDS = 600
_DUMP_SECONDS = 2  # for a process that hangs to write its stack
_PACKAGE_ROOT = str(Path(__file__).parents[2])
_LAUNCH = (
    f"import sys; sys.path.insert(0, {_PACKAGE_ROOT!r}); "
    "from ray_rlhf.envs.fork_server import main; main()"
)


class CallFailed(Exception):
    """The user's code raised, hung or killed its process. The message has its traceback."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = (
            kind  # raised, timeout or died; unusable if its answer cannot be shown to the model
        )


class EnvProcess:
    """One process, which is started at its first call. After a failure it is dead for good."""

    def __init__(self, server: "ForkServer") -> None:
        self.server, self.process, self.alive = server, None, True

    def call(
        self,
        who: str,
        timeout: float,
        method: str,
        *arguments: Any,
        seconds_left: Callable[[], float] = lambda: 0,
    ) -> Any:
        """After `timeout`, the call goes on for as long as it has `seconds_left`."""
        if self.process is None:
            self.stack = TemporaryFile()  # noqa: SIM115
            self.connection, self.process = self.server.fork(self.stack.fileno())
        try:
            self.stack.seek(0)
            self.stack.truncate()
            self.connection.send((method, arguments))
            wait = timeout
            while not self.connection.poll(wait):
                if (wait := seconds_left()) <= 0:
                    self._dump_stack()
                    cause = f"{who} gave no answer within {timeout:g} s (env.timeout)"
                    raise self._failure("timeout", cause)
            while (reply := self.connection.recv()) == UNTIMED:
                pass
        except (EOFError, OSError):
            raise self._failure("died", f"{who} ended its process") from None
        for text in reply.notices:
            notices.post(text)
        if reply.failure == "raised":
            raise self._failure("raised", f"{who} raised:\n{reply.value}")
        if reply.failure:
            self.kill()
            if reply.failure == "service":
                raise EpisodeError(reply.value)
            raise CallFailed(reply.failure, reply.value)
        return reply.value

    def kill(self) -> None:
        self.alive = False
        if self.process:
            kill_tree(self.process)

    def _dump_stack(self) -> None:
        assert self.process
        with suppress(psutil.Error):
            self.process.send_signal(DUMP_STACK)
        before, deadline = 0, time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if before == (before := os.fstat(self.stack.fileno()).st_size) != 0:
                return

    def _failure(self, kind: str, message: str) -> CallFailed:
        self.kill()
        with self.stack, self.connection:
            self.stack.seek(0)
            dumped = self.stack.read().decode(errors="replace").rpartition("first):")[2]
        frames = re.finditer(r' *File "(.*)", line .*', dumped * (kind != "raised"))
        own = [frame[0] for frame in frames if is_users(frame[1])][::-1]
        return CallFailed(kind, "\n".join([message, *own[-12:]]))


class ForkServer:
    """The constructor returns at once, and `wait` when the user's code has been imported."""

    def __init__(self, settings: EnvSettings, sandbox: SandboxSettings) -> None:
        try:
            settings_bytes = cloudpickle.dumps((settings, sandbox))  # with any code held in memory
        except Exception as error:
            raise InputError(
                f"env cannot be sent to its processes ({first_line(error)}); name its code as "
                "file.py:name"
            ) from None
        self.control, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C does not reach it, and the step can still finish.
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _LAUNCH, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection, self.lock = Connection(self.control.dup().detach()), threading.Lock()
        self.connection.send(sys.path)
        self.connection.send(user_modules.current())
        self.connection.send(bool(settings.agent))
        self.connection.send_bytes(settings_bytes)
        self.close = weakref.finalize(self, _close, self.control, self.connection, self.process)

    def wait(self) -> None:
        error = f"the environment's code ended its process, or took {_IMPORT_SECONDS} s to import"
        with suppress(EOFError, OSError):
            error = self.connection.recv() if self.connection.poll(_IMPORT_SECONDS) else error
        if error:
            self.process.kill()
            raise InputError(error)

    def fork(self, stack_file: int) -> tuple[Connection, Any]:
        ours, theirs = socket.socketpair()
        with self.lock, ours, theirs:
            try:
                socket.send_fds(self.control, [b"."], [theirs.fileno(), stack_file])
                worker = psutil.Process(self.connection.recv())
            except (EOFError, OSError, psutil.Error) as error:
                raise RunError(f"cannot start a worker process for env: {error!r}") from None
            return Connection(ours.detach()), worker


class WorkerPool:
    """Calls go in, and futures come out. A thread waits for each, so decoding goes on meanwhile."""

    def __init__(self, settings: EnvSettings, sandbox: SandboxSettings) -> None:
        self.size = _pool_size(settings)
        self.settings, self.sandbox = settings, sandbox
        self.server, self.started = ForkServer(settings, sandbox), False
        self.threads = ThreadPoolExecutor(self.size)
        self.cores = threading.Semaphore(CORES)
        self.idle: list[EnvProcess] = []
        self.busy: set[EnvProcess] = set()

    def ensure_started(self) -> None:
        """A fork server that has died is replaced."""
        if self.started and self.server.process.poll() is not None:
            self.server = ForkServer(self.settings, self.sandbox)
            self.started = False
            self.idle = []
        if not self.started:
            self.server.wait()
            self.started = True

    def acquire(self) -> EnvProcess:
        """The most recently used one that still lives, or a new one."""
        while True:
            try:
                worker = self.idle.pop()
            except IndexError:
                worker = EnvProcess(self.server)
            if not worker.process or not worker.connection.poll():
                self.busy.add(worker)
                return worker
            worker.kill()

    def release(self, worker: EnvProcess) -> None:
        self.busy.discard(worker)
        if worker.alive:
            self.idle.append(worker)

    def submit(
        self,
        worker: EnvProcess | None,
        who: str,
        method: str,
        *arguments: Any,
        needs_core: bool = False,
    ) -> Future[Any]:
        """With no `worker`, any serves for this one call.

        A call that `needs_core` waits for one, or the sandbox's clock would time the others too.
        """

        def call() -> Any:
            with self.cores if needs_core else nullcontext():
                own = worker or self.acquire()
                try:
                    return own.call(who, self.settings.timeout, method, *arguments)
                finally:
                    if not worker:
                        self.release(own)

        return self.threads.submit(call)

    def submit_once(
        self, who: str, method: str, *arguments: Any, seconds_left: Callable[[], float]
    ) -> Future[Any]:
        """A new process serves this call, and then ends with all that it has started."""
        worker, timeout = self.acquire(), self.settings.timeout

        def call() -> Any:
            try:
                return worker.call(who, timeout, method, *arguments, seconds_left=seconds_left)
            finally:
                worker.kill()
                self.release(worker)

        return self.threads.submit(call)

    def abandon(self) -> None:
        """End the calls and environments of episodes that will not go on."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.threads = ThreadPoolExecutor(self.size)
        for worker in list(self.busy):
            worker.kill()
            self.busy.discard(worker)

    def close(self) -> None:
        self.abandon()
        self.idle.clear()
        self.server.close()


def _pool_size(settings: EnvSettings) -> int:
    if settings.workers != "auto":
        return settings.workers
    starts_servers = any(not server.is_url for server in expanded(settings, "env").servers)
    if starts_servers or isinstance(settings.agent, AgentCommand):
        return 32
    return 64 if settings.agent else 128


def _close(control: socket.socket, connection: Connection, process: Any) -> None:
    control.close()
    connection.close()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        kill_tree(psutil.Process(process.pid))
        process.wait()
