"""One actor on the driver's node that hosts the services which a worker group shares.

The services are plain classes: `Channel`, `KeyValueStore`, `FileServer`, `Launcher` and
`Heartbeats`. They share an actor only because each further process would slow every start.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.worker_env import WorkerEnvironment
from ray_rlhf.core import heap

SERVICE_ACTOR = "ray_train"  # its name, and that of its log


class ServiceActor:
    """Each call runs in a thread of its own, so a service's methods may block."""

    def __init__(self, environment: WorkerEnvironment, logs: Path, classes: list[type]) -> None:
        environment.apply(logs)
        heap.return_large_blocks()
        self.services = {cls.__name__: cls() for cls in classes}

    def call(self, qualified_name: str, *arguments: Any) -> Any:
        service, method = qualified_name.split(".")
        return getattr(self.services[service], method)(*arguments)


@dataclass(frozen=True)
class Services:
    """A handle that any process can use, as in `services.call(Channel.send, event)`."""

    actor: Any

    def submit(self, method: Callable[..., Any], *arguments: Any) -> ray.ObjectRef:
        return self.actor.call.remote(method.__qualname__, *arguments)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return ray.get(self.submit(method, *arguments))


class FileServer:
    """Reads the driver's files for workers on other nodes, which then need no shared disk."""

    def read(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


class KeyValueStore:
    """The store through which the ranks find each other."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.changed = threading.Condition()

    def set(self, key: str, value: Any) -> None:
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key: str) -> Any:
        """Blocks until the key is set."""
        with self.changed:
            self.changed.wait_for(lambda: key in self.values)
            return self.values[key]

    def has(self, keys: list[str]) -> bool:
        return all(key in self.values for key in keys)

    def add(self, key: str, amount: int) -> int:
        """Counters are stored as decimal bytes, as torch's stores expect."""
        with self.changed:
            total = int(self.values.get(key, 0)) + amount
            self.set(key, b"%d" % total)
            return total
