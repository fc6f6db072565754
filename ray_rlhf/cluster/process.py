"""Setting up a Ray worker's process for its role."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import ray

from ray_rlhf.store.locks import attend


@dataclass(frozen=True)
class Seat:
    log: Path
    threads: int
    cuda: bool
    # Not through Ray's runtime environment, which its dashboard and its logs show.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def take(self) -> None:
        """Call before the role's own imports."""
        if self.log.parent.is_dir():  # on another node, Ray's own logs get the output
            with self.log.open("ab") as log:
                for descriptor in (1, 2):
                    os.dup2(log.fileno(), descriptor)
            attend(self.log.parent.parent)
        node, cards = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
        os.write(1, f"process {os.getpid()} on node {node[:6]} with cards {cards}\n".encode())
        os.environ |= self.secrets
        if not self.cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a worker with no share every card
        # Ray allows a worker one thread. The roles take turns, so each may use all the cores.
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)


def own_secrets() -> dict[str, str]:
    """The driver's credentials for the hub and for runs behind an address."""
    names = ("HF_TOKEN", "HF_ENDPOINT", "AWS_")
    return {name: value for name, value in os.environ.items() if name.startswith(names)}
