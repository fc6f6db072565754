"""The process that imports the user's code once, and forks a worker whenever one is needed.

When its socket closes, as it does if the sampler dies, it ends every process below it.
"""

import gc
import os
import signal
import socket
import sys
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection

import psutil

from ray_rlhf.config import user_modules
from ray_rlhf.config.user_code import user_errors
from ray_rlhf.core.errors import RunError
from ray_rlhf.envs.agent import away_from_openai
from ray_rlhf.envs.worker import Runtime

_GRACE_SECONDS = 2  # for idle workers to close their MCP servers


def kill_tree(process: psutil.Process) -> None:
    """The process leads a group, which finds its children even if it has died."""
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                member.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    parent = Connection(os.dup(control.fileno()))
    sys.path[:] = parent.recv()
    user_modules.import_from(parent.recv())
    has_agent = parent.recv()
    try:
        with user_errors("the environment's code"):
            with away_from_openai() if has_agent else nullcontext():
                settings = parent.recv()  # which imports any code that was given as an object
            runtime = Runtime(*settings)
    except RunError as error:
        parent.send(str(error))
        return
    gc.freeze()  # or each worker's first collection would copy every page of the libraries
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # dead workers are reaped at once
    with suppress(OSError):
        parent.send(None)
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            if not (worker := os.fork()):
                control.close()
                parent.close()
                _work(runtime, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            parent.send(worker)
    workers = psutil.Process().children()
    for alive in psutil.wait_procs(workers, _GRACE_SECONDS)[1]:
        kill_tree(alive)
    os._exit(0)  # the user's code may have left threads running


def _work(runtime: Runtime, pipe: int, stack_file: int) -> None:
    os.setpgid(0, 0)
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in (pipe, stack_file):
            os.set_inheritable(descriptor, False)
        runtime.serve(Connection(pipe), stack_file)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # with whatever the user's code has started
