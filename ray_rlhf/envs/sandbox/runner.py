"""Running one program in the sandbox, and ending it at its limits."""

import json
import os
import secrets
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Literal

from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.cores import core_count
from ray_rlhf.envs.sandbox import bubblewrap
from ray_rlhf.errors import InputError

Ending = Literal["finished", "exited", "failed", "timeout", "too much output"]
CORES = core_count()
_BOOTSTRAP = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Outcome:
    ending: Ending  # "exited" is with status 0, but before the program's last line
    stdout: str
    stderr: str


class Sandbox:
    """Python source goes in, and its output and how it ended come out. Threads may share it."""

    def __init__(self, settings: SandboxSettings) -> None:
        """Raises if it cannot run a program here, so that no response is ever blamed for that."""
        self.settings = settings
        self.wrapper = bubblewrap.command() if settings.enabled else []
        if (trial := self.run("pass", seconds=60)).ending != "finished":
            cause = trial.stderr.strip().rpartition("\n")[2] or trial.ending
            raise InputError(
                f"the sandbox cannot run Python here ({cause}). It needs bubblewrap 0.7 or later, "
                f"and the right to create namespaces; see to those, {bubblewrap.ADVICE}"
            )

    def run(self, source: str, stdin: str = "", imported: str = "", seconds: float = 0) -> Outcome:
        """`imported` runs first in the same namespace, with a `__name__` other than `__main__`."""
        receipt = secrets.token_hex(16)  # printed after the last line, so an early exit lacks it
        job = self._job([("program", imported), ("__main__", source)], receipt)
        python = [bubblewrap.PYTHON, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, str(len(job))]
        with TemporaryFile() as given, TemporaryDirectory(prefix="ray-rlhf-") as folder:
            given.write(job + stdin.encode(errors="replace"))
            given.seek(0)
            with subprocess.Popen(
                [*self.wrapper, *python],
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=_ENVIRONMENT,
                start_new_session=True,
            ) as process:
                try:
                    limit, outputs = self._read(process, seconds or self.settings.seconds)
                finally:
                    with suppress(ProcessLookupError):  # bubblewrap's death ends all inside it
                        os.killpg(process.pid, signal.SIGKILL)
        stdout, stderr = (one[: self.settings.output_bytes] for one in outputs)
        text = stdout.decode(errors="replace")
        ending: Ending = "failed" if process.returncode else "exited"
        if not process.returncode and receipt in text:
            ending = "finished"
        return Outcome(limit or ending, text.replace(receipt, ""), stderr.decode(errors="replace"))

    def _job(self, parts: Sequence[tuple[str, str]], receipt: str) -> bytes:
        settings, memory = self.settings, int(self.settings.memory_gb * 2**30)
        limits = {"RLIMIT_AS": memory, "RLIMIT_FSIZE": memory, "RLIMIT_CORE": 0}
        user = 0
        if settings.enabled:  # the limit counts all of a user's processes, so each gets its own
            limits["RLIMIT_NPROC"] = settings.processes
            user = (2**30 + secrets.randbelow(2**29)) * bubblewrap.is_root()
        job = {"parts": parts, "receipt": receipt, "limits": limits, "user": user}
        return json.dumps(job | {"packages": bubblewrap.PACKAGES}).encode()

    def _read(self, process: Any, seconds: float) -> tuple[Ending | None, list[bytearray]]:
        """The limit that the program reached, if any, and its two outputs."""
        deadline, outputs = time.monotonic() + seconds, [bytearray(), bytearray()]
        with selectors.DefaultSelector() as pipes:
            for pipe, output in zip((process.stdout, process.stderr), outputs, strict=True):
                pipes.register(pipe, selectors.EVENT_READ, output)
            while pipes.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, _ in pipes.select(left):
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        pipes.unregister(key.fileobj)
                if sum(map(len, outputs)) > self.settings.output_bytes:
                    return "too much output", outputs
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
            return None, outputs
        return "timeout", outputs
