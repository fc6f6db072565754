"""Telling a stuck worker from a slow one, by the heartbeats."""

import math
import time
from contextlib import suppress
from typing import Any

import psutil
import ray

from ray_rlhf.cluster.heartbeats import BEAT_SECONDS, Beat
from ray_rlhf.cluster.nodes import node_selector
from ray_rlhf.cluster.services import SERVICE_ACTOR
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import uses_vllm
from ray_rlhf.core.errors import WorkerLost

_MULTIPLE = 10  # of `stall_seconds`, and of the longest standstill so far
_VLLM_MULTIPLE = 120  # its client has deadlines of its own, and those should come first


class Watchdog:
    """A worker is *frozen* if its heartbeat stops and its process then uses no CPU time.

    The run is at a *standstill* while no worker's position changes, as in a deadlock. The clock
    skips any time in which the driver was not watching, such as a callback or a laptop's sleep.
    """

    def __init__(self) -> None:
        self.clock, self.ticked_at, self.longest_standstill = 0.0, time.monotonic(), 0.0

    def watch(self, config: Config) -> None:
        """Call at the start of each run."""
        self.seconds = config.cluster.stall_seconds or math.inf
        self.floor = self.seconds * (_VLLM_MULTIPLE if uses_vllm(config) else _MULTIPLE)
        self.floor += sum(reward.timeout for reward in config.rewards)
        self.floor += config.env.timeout * config.env.max_turns if config.env else 0
        self.beats: dict[str, Beat] = {}
        self.heard_at: dict[str, float] = {}
        self.examining: dict[str, Any] = {}
        self.moved_at = self.clock

    def moved(self) -> None:
        self.longest_standstill = max(self.longest_standstill, self.clock - self.moved_at)
        self.moved_at = self.clock

    def hear(self, beats: dict[str, Beat]) -> None:
        for name, beat in beats.items():
            if beat != (before := self.beats.get(name)):
                self.beats[name], self.heard_at[name] = beat, self.clock
                self.examining.pop(name, None)
                if not before or beat.position != before.position:
                    self.moved()

    def tick(self, now: float) -> None:
        """Raises after too long a standstill. The next is allowed to be longer."""
        before, self.ticked_at = self.ticked_at, now
        self.clock += min(now - before, 3 * BEAT_SECONDS)
        still = self.clock - self.moved_at
        if still > max(self.floor, _MULTIPLE * self.longest_standstill):
            self.moved()
            raise WorkerLost(f"no worker made any progress for {still:.0f} s")

    def frozen(self) -> list[str]:
        """Half of `stall_seconds` is for a beat to come, and half for the process to run."""
        half, found = self.seconds / 2, []
        for name, beat in self.beats.items():
            # The others are heard through the service actor, so its silence is not theirs.
            now = self.clock if name == SERVICE_ACTOR else self.heard_at[SERVICE_ACTOR]
            if now - self.heard_at[name] <= max(half, 2 * BEAT_SECONDS):
                continue
            if name not in self.examining:
                where = {"num_cpus": 0, "label_selector": node_selector(beat.node)}
                task = ray.remote(_uses_no_cpu).options(**where)
                self.examining[name] = task.remote(beat.pid, half)
            elif ray.wait([self.examining[name]], timeout=0)[0]:
                self.heard_at[name] = now
                with suppress(ray.exceptions.RayError):  # its node has gone
                    if ray.get(self.examining.pop(name)):
                        self.heard_at[name] = math.inf  # until its replacement's first beat
                        found.append(name)
        return found


def _uses_no_cpu(pid: int, seconds: float) -> bool:
    """Native code that holds the GIL also stops a heartbeat, but it uses CPU time."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        before = process.cpu_times()
        time.sleep(seconds)
        return process.cpu_times() == before and process.status() != psutil.STATUS_ZOMBIE
    return False
