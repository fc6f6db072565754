"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ray_rlhf.core.errors import InputError, RunError, first_line
from ray_rlhf.core.waiting import waiting

# Ray reads some of these as it is imported, so this module imports it late.
_GUARD = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds to loopback
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback
}
# Nobody reads a private Ray's metrics or streamed logs, and collecting them stalls the workers.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "inf",
}
_MARK = "RAY_RLHF_PRIVATE_RAY"  # inherited by every process of one private Ray
_private_in_use = threading.Lock()


def cluster_given(address: str | None) -> bool:
    return _running() or _address(address) is not None


@contextmanager
def ray_session(address: str | None, cpus: int, gpus: int) -> Iterator[bool]:
    """Use the running Ray, join a cluster, or start a private Ray. Yields whether it is private."""
    if _running():
        if _in_placement_group():
            raise InputError(
                "workers cannot start from inside a placement group, such as a Ray Tune trial's; "
                "set cluster.inline=true, which uses what the group has reserved"
            )
        yield False
    elif address := _address(address):
        with _joined(address):
            yield False
    else:
        with private_ray(cpus, gpus), _private_in_use:
            yield True


def why_inline() -> str | None:
    """Why this process's Ray has no room for a run's workers, if it has none."""
    if _private_in_use.locked():
        return "an open Trainer has this process's Ray"
    if _in_placement_group():
        return "it is in a placement group, such as a Ray Tune trial's"
    return None


def _running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _in_placement_group() -> bool:
    """Ray would put our workers in the caller's group, which has room only for the caller."""
    if not _running():
        return False
    context = sys.modules["ray"].get_runtime_context()
    captures = context.should_capture_child_tasks_in_placement_group
    return bool(context.get_placement_group_id() and captures)


def _address(given: str | None) -> str | None:
    address = given or os.environ.get("RAY_ADDRESS")  # a submitted job has it set
    if address and address.startswith(("ray://", "http")):
        raise InputError(
            f"the driver has to run on a node of the cluster, so it cannot join {address}; "
            "submit a job there, or set cluster.address=local"
        )
    return address if address and address != "local" else None


@contextmanager
def private_ray(cpus: int, gpus: int = 0) -> Iterator[None]:
    with _environment(_GUARD | QUIET | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        from ray_rlhf.core.internals.ray import loopback_only

        inherited = {
            "HOME": str(Path.home()),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        mark = secrets.token_hex(8)
        earlier = set(psutil.Process().children())
        started: set[psutil.Process] = set()
        with loopback_only(), ExitStack() as cleanup:
            cleanup.callback(_shut_down, started, mark)
            with tempfile.TemporaryDirectory() as home, _environment({"HOME": home, _MARK: mark}):
                # Without this file, the head asks cloud metadata services where it is.
                Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
                options = dict(num_cpus=cpus, num_gpus=gpus, runtime_env={"env_vars": inherited})
                try:
                    with deferring_interrupts():
                        _init("local", **options)
                except Exception as error:  # Ray raises a bare one when a busy machine is slow
                    raise RunError(
                        f"Ray did not start ({first_line(error)}); cluster.inline=true needs none"
                    ) from error
                finally:
                    started |= set(psutil.Process().children()) - earlier
            yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        _init(address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@waiting("Starting Ray")
def _init(address: str, **options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(
        address,
        include_dashboard=False,
        log_to_driver=False,
        configure_logging=False,
        logging_level=logging.WARNING,
        **options,
    )
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray installed its own handler


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Handle a first Ctrl-C after the block, since a half-started Ray cannot be shut down."""
    usual, received = signal.getsignal(signal.SIGINT), list[int]()
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def defer(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if received:
            signal.raise_signal(signal.SIGINT)


def _shut_down(started: set[psutil.Process], mark: str) -> None:
    """`ray.shutdown` returns while its workers and agents, and their children, still run."""
    import ray

    processes = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        # An agent that was starting when its raylet ended has no parent, so find it by the mark.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == mark:
                    processes.add(process)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=2)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
