"""A vLLM server that we start, put to sleep, start again when it dies, and end."""

import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.envs.fork_server import kill_tree
from ray_rlhf.rollout.vllm import launch
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.client import Client, ServerDown
from ray_rlhf.rollout.vllm.server import Server

_START_SECONDS = 3600
_STOP_SECONDS = 5
# The shell becomes the server. Its child waits on a pipe that closes however this process ends, and
# then removes the folder $0 and ends the process group. As a grandchild, it is not killed by Ray.
_WITH_WATCHDOG = f"""
exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; rm -rf "$0"; kill -TERM 0; sleep {_STOP_SECONDS}; kill -KILL 0) &
exec "$@" 3<&-
"""
_ERROR = re.compile(r"(?:\w*(?:Error|Exception)|error): .*(?:\n.*Value error.*)?")


class StartedServer(Server):
    """Its output goes to `log`. `scratch` is removed if this process is killed."""

    def __init__(self, spec: SamplerSpec, adapter: ServedAdapter, log: Path, scratch: Path) -> None:
        assert spec.vllm
        super().__init__(spec.vllm.server)
        self.sampler_spec, self.sleeps = spec, spec.vllm.shares_gpus
        self.served, self.log, self.scratch = adapter, log, scratch
        self.load_advice = f"See {log}. vLLM may not adapt all of lora.targets in this model"
        self.image_advice = f"See {log}, or set rollout.engine=native"
        self.takes_images = False  # until then it loads no vision tower
        self.process: psutil.Popen | None = None
        self.asleep, self.has_started, self.log_start = False, False, 0

    def bring_up(self) -> None:
        if not self.process:
            self._start()
        if self.asleep:
            self.client.post("/wake_up")
            self.asleep = False

    def make_room(self, tokens: int) -> None:
        """vLLM's longest sample is fixed at its start. It at least doubles, as starting is slow."""
        served = self.served
        served.max_tokens = max(tokens, min(2 * served.max_tokens, served.limits.total))
        self.stop()

    def accept_images(self) -> None:
        if not self.takes_images:
            self.takes_images = True
            self.stop()

    def rest(self) -> None:
        """Level 1 moves the weights to host memory and drops the KV cache."""
        if self.process and not self.asleep and self.sleeps:
            with suppress(ServerDown):  # it is started again when it cannot be woken
                self.asleep = True
                self.client.post("/sleep?level=1")

    def stop(self) -> None:
        process, self.process, self.asleep = self.process, None, False
        if process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)  # so that it removes its shared memory
            with suppress(psutil.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            kill_tree(process)
            process.communicate()

    def close(self) -> None:
        self.abandon()  # so that no thread starts it again
        self.stop()

    def describe(self) -> str:
        return f"The vLLM server whose log is {self.log}"

    def logged_error(self) -> str:
        """The first since it started. The later ones only say that one of its processes failed."""
        lines = self.log.read_bytes()[self.log_start :].decode(errors="replace").splitlines()
        found = _ERROR.search("\n".join(line for line in lines if "WARNING" not in line))
        return f" ({' '.join(found[0].split()):.500})" if found else ""

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        url, key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        command = launch.command_line(self.sampler_spec, self.served, port, self.takes_images)
        with self.log.open("a", encoding="utf-8") as log:
            print(shlex.join(command), file=log, flush=True)
            self.log_start = log.tell()
            # In a session of its own, Ctrl-C does not reach it, and the step can still finish.
            self.process = process = psutil.Popen(
                ["/bin/sh", "-c", _WITH_WATCHDOG, str(self.scratch), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=launch.environment(self.sampler_spec, command[0], url, key),
                start_new_session=True,
            )
        self.client, deadline = Client(url, key), time.monotonic() + _START_SECONDS
        while not self.client.healthy():
            if (status := process.poll()) is not None:
                cause = f"it ended with status {status}"
                if self.has_started or status == -signal.SIGKILL:
                    raise ServerDown(cause)
                raise InputError(
                    f"vLLM did not start: {cause}{self.logged_error()}. See {self.log}"
                )
            if time.monotonic() > deadline:
                raise RunError(f"vLLM did not start within {_START_SECONDS} s; see {self.log}")
            time.sleep(0.2)
        self.has_started = True
