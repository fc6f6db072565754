"""Setting up a Ray worker's process for its role."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from ray_rlhf import heap, shelf
from ray_rlhf.store.locks import attend


@dataclass(frozen=True)
class Assignment:
    """One run, as the workers of one role get it."""

    number: int
    logs: Path
    relay: Any
    settings: Any  # in the object store, so that those who pass it on import nothing for it


@dataclass(frozen=True)
class Seat:
    name: str
    threads: int
    cuda: bool
    keeps: bool = False  # what it loads, for later runs
    # Not through Ray's runtime environment, which its dashboard and its logs show.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def take(self, logs: Path) -> None:
        """Call for each run, and the first time before the role's own imports."""
        heap.tidy()
        if self.keeps:
            shelf.start_keeping()
        if logs.is_dir():  # on another node, Ray's own logs get the output
            with (logs / f"{self.name}.log").open("ab") as log:
                for descriptor in (1, 2):
                    os.dup2(log.fileno(), descriptor)
            attend(logs.parent)
        node, cards = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
        os.write(1, f"process {os.getpid()} on node {node[:6]} with cards {cards}\n".encode())
        os.environ |= self.secrets
        if not self.cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a worker with no share every card
        # Ray allows a worker one thread. The roles take turns, so each may use all the cores.
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        # Idle threads spin from one operation to the next. Any longer, and where roles overlap
        # they would keep the cores from those they wait for.
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)


def own_secrets() -> dict[str, str]:
    """The driver's credentials for the hub and for runs behind an address."""
    names = ("HF_TOKEN", "HF_ENDPOINT", "AWS_")
    return {name: value for name, value in os.environ.items() if name.startswith(names)}
