"""Running one program in the sandbox, and ending it at its limits."""

import marshal
import os
import secrets
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from types import CodeType
from typing import IO, Any, Literal

from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.core.cores import core_count
from ray_rlhf.core.errors import InputError
from ray_rlhf.envs.sandbox import bubblewrap, warden

Ending = Literal[
    "finished", "failed", "timeout", "too much output", "too much memory", "too many processes"
]
_ENDINGS: dict[int, Ending] = {
    warden.FINISHED: "finished",
    warden.TOO_MUCH_MEMORY: "too much memory",
    warden.TOO_MANY_PROCESSES: "too many processes",
}
CORES = core_count()
_BOOTSTRAP = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
_PYTHON = [bubblewrap.PYTHON, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP]
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_START, _SECONDS_TO_END = 60, 10


@dataclass(frozen=True)
class Outcome:
    ending: Ending  # "finished" is with status 0
    stdout: str
    stderr: str
    reports: list[bytes]  # the lines that the bootstrap or a harness reported
    seconds: float  # since the last report


class Sandbox:
    """Python source goes in, and its output and how it ended come out. Threads may share it.

    Whenever the sandbox itself does not start, it raises, so that no response is blamed for that.
    """

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        self.wrapper = bubblewrap.command() if settings.enabled else []
        self.run("pass")

    def run(self, source: str, stdin: str = "") -> Outcome:
        return self._run(self._job(source, ()), b"", stdin)

    def run_harness(self, modules: Sequence[str], data: bytes) -> Outcome:
        """Load these modules of ours in order, and call the last one's `main(given, reports)`.

        Both arguments are file descriptors. `data` can be read from the first. Each line that is
        written to the second is returned, and starts the time limit afresh. A harness that writes
        none has failed to start.
        """
        return self._run(self._job("", modules), data, "")

    def _job(self, source: str, modules: Sequence[str]) -> bytes:
        settings, memory = self.settings, int(self.settings.memory_gb * 2**30)
        limits = {"RLIMIT_AS": memory, "RLIMIT_FSIZE": memory, "RLIMIT_CORE": 0}
        user, processes = 0, settings.processes + bool(modules)
        if settings.enabled:  # the limit counts all of a user's processes, so each gets its own
            limits["RLIMIT_NPROC"] = processes + 1  # with the warden
            user = (2**30 + secrets.randbelow(2**29)) * bubblewrap.is_root()
        compiled = [(name, _compiled(name)) for name in modules]
        job = {"source": source, "modules": compiled, "limits": limits, "user": user}
        watched = {"memory": memory, "processes": processes, "sandboxed": settings.enabled}
        job |= {"warden": _compiled(warden.__name__), "watched": watched}
        return marshal.dumps(job | {"packages": bubblewrap.PACKAGES})

    def _run(self, job: bytes, data: bytes, stdin: str) -> Outcome:
        reading, writing = os.pipe()
        with (
            os.fdopen(reading, "rb") as reports,
            os.fdopen(writing, "wb") as their_end,
            _file_of(job + data) as given,
            _file_of(stdin.encode(errors="replace")) as input_file,
            TemporaryDirectory(prefix="ray-rlhf-") as folder,
            subprocess.Popen(
                [*self.wrapper, *_PYTHON, *map(str, (given.fileno(), writing, len(job)))],
                stdin=input_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(given.fileno(), writing),
                cwd=folder,
                env=_ENVIRONMENT,
                start_new_session=True,
            ) as process,
        ):
            try:
                their_end.close()
                limit, (*outputs, reported), deadline = self._read(process, reports)
                seconds = self.settings.seconds - (deadline - time.monotonic())
            finally:
                _end(process)
        size = self.settings.output_bytes
        stdout, stderr = (output[:size].decode(errors="replace") for output in outputs)
        ending = limit or _ENDINGS.get(process.returncode, "failed")
        if not reported:  # the first report comes before any of the model's code runs
            cause = stderr.strip().rpartition("\n")[2] or ending
            advice = bubblewrap.advice() if self.wrapper else "Is sandbox.memory_gb too low?"
            raise InputError(f"the sandbox cannot run Python here ({cause}). {advice}")
        return Outcome(ending, stdout, stderr, bytes(reported).split(b"\n")[:-1], seconds)

    def _read(
        self, process: Any, reports: IO[bytes]
    ) -> tuple[Ending | None, list[bytearray], float]:
        """The limit that the program reached, if any; its outputs and reports; and its deadline."""
        deadline = time.monotonic() + _SECONDS_TO_START
        outputs = [bytearray(), bytearray(), bytearray()]
        with selectors.DefaultSelector() as pipes:
            for index, pipe in enumerate((process.stdout, process.stderr, reports)):
                pipes.register(pipe, selectors.EVENT_READ, outputs[index])
            while pipes.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, _ in pipes.select(left):
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        pipes.unregister(key.fileobj)
                    elif key.fileobj is reports:
                        deadline = time.monotonic() + self.settings.seconds
                if sum(map(len, outputs[:2])) > self.settings.output_bytes:
                    return "too much output", outputs, deadline
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
            return None, outputs, deadline
        return "timeout", outputs, deadline


def _end(process: Any) -> None:
    """The warden ends all of the program's processes once its output has no reader."""
    process.stdout.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_END if sys.platform == "linux" else 0)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _file_of(content: bytes) -> IO[bytes]:
    file = TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


@cache
def _compiled(module: str) -> CodeType:
    """The sandbox may not see our files, and would otherwise compile them for each program."""
    spec: Any = find_spec(module)
    return spec.loader.get_code(module)
