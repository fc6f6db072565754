"""Each worker's heartbeat, which shows that its process runs, and whether its work moves on."""

import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import ray

from ray_rlhf.cluster.services import SERVICE_ACTOR, Services
from ray_rlhf.core import retrying
from ray_rlhf.core.importing import gc_paused

BEAT_SECONDS = 2


class Beat(NamedTuple):
    node: str
    pid: int
    number: int
    position: int  # a hash that changes whenever the work moves on


class Heartbeats:
    """The service that holds each worker's latest beat."""

    def __init__(self) -> None:
        self.beats: dict[str, Beat] = {}
        self.own = _beats(lambda: 0)

    def put(self, name: str, beat: Beat) -> None:
        self.beats[name] = beat

    def read(self) -> dict[str, Beat]:
        """The answer is the service actor's own beat too."""
        return self.beats | {SERVICE_ACTOR: self.own()}


def start_heartbeat(services: Services, name: str, also: Callable[[], None] = lambda: None) -> None:
    """Call this from the thread that does the work. `also` is called with each beat."""
    working = threading.get_ident()
    next_beat = _beats(lambda: _position(working))

    def beat() -> None:
        while True:
            services.submit(Heartbeats.put, name, next_beat())
            also()
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def _beats(position: Callable[[], int]) -> Callable[[], Beat]:
    node, numbers = ray.get_runtime_context().get_node_id(), count()
    return lambda: Beat(node, os.getpid(), next(numbers), position())


def _position(thread: int) -> int:
    """The thread's stack, and what moves while that waits: MiB on disk, and services' answers."""
    with gc_paused():  # before Python 3.11.9, a collection in this call could deadlock
        frame = sys._current_frames().get(thread)
    stack = (
        [(entry.f_code.co_name, line) for entry, line in traceback.walk_stack(frame)]
        if frame
        else []
    )
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return hash((*stack, (usage.ru_inblock + usage.ru_oublock) // 2048, retrying.answers))
