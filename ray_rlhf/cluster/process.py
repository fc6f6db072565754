"""Setting up a Ray worker's process for its role."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Seat:
    log: Path
    threads: int
    cuda: bool

    def take(self) -> None:
        """Call before the role's own imports."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        if not self.cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a worker with no share every card
        # Ray allows a worker one thread. The roles take turns, so each may use all the cores.
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)
