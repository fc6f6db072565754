"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ray_rlhf.errors import InputError, first_line

# Ray reads some of these as it is imported, so this module imports it late.
_GUARD = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds to loopback
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback
}


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[bool]:
    """Ray, for the length of the block; true if it is a private one."""
    address = address or os.environ.get("RAY_ADDRESS")  # a submitted job has it set
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
    elif address and address != "local":
        with _joined(address):
            yield False
    else:
        with private_ray(cpus):
            yield True


@contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    with _environment(_GUARD | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # For a program that imported Ray, or ran it, before it called us.
        clusters, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        AuthenticationTokenLoader.instance().reset_cache()
        inherited = {
            "HOME": str(Path.home()),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        earlier = set(psutil.Process().children())
        started: set[psutil.Process] = set()
        try:
            with tempfile.TemporaryDirectory() as home, _environment({"HOME": home}):
                # Without this file, the head asks cloud metadata addresses where it is.
                Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
                try:
                    _init("local", num_cpus=cpus, runtime_env={"env_vars": inherited})
                finally:
                    started = set(psutil.Process().children()) - earlier
            yield
        finally:
            _shut_down(started)
            ray_constants.ENABLE_RAY_CLUSTER = clusters
            AuthenticationTokenLoader.instance().reset_cache()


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
        signal.signal(signal.SIGTERM, on_terminate)  # Ray put its own there


def _shut_down(started: set[psutil.Process]) -> None:
    """`ray.shutdown` returns while its workers and agents, and their children, still run."""
    import ray

    family = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=2)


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
