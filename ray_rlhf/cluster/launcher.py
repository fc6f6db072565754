"""Starting the learner's ranks under Ray Train, and ending them."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.core.errors import first_line
from ray_rlhf.core.importing import gc_paused
from ray_rlhf.core.internals.ray import lean_trainer, ping

_PING_SECONDS = 60


class Launcher:
    """Runs Ray Train's blocking `fit`, and holds the ranks' actor handles meanwhile.

    Train does not retry: after a death the driver starts every role again.
    """

    def __init__(self) -> None:
        self.ranks: list[Any] = []
        self.placement_group: Any = None  # in which Train reserves the ranks' resources
        self.started = threading.Event()
        self.aborted = False

    def fit(
        self, run_rank: Callable[[], None], nodes: list[dict[str, str]], gpus: float, storage: Path
    ) -> None:
        """Start a rank for each node selector. Returns when they have all ended, or one died."""
        try:
            _trainer(run_rank, nodes, gpus, storage).fit()
        except Exception as error:  # the ranks catch their own exceptions
            print(error, flush=True)

    def register(self, rank: Any, placement_group: Any, world_size: int) -> None:
        self.placement_group = placement_group
        self.ranks.append(rank)
        if len(self.ranks) == world_size:
            self.started.set()
        if self.aborted:
            self.abort()

    def wait_until_started(self) -> Any:
        """Returns the ranks' placement group."""
        self.started.wait()
        return self.placement_group

    def all_alive(self) -> bool:
        try:
            ray.get([ping(rank) for rank in self.ranks], timeout=_PING_SECONDS)
        except ray.exceptions.RayError as error:
            print(first_line(error), flush=True)
            return False
        return True

    def abort(self) -> None:
        """`fit` cannot be cancelled, but it frees Train's resources once the ranks are dead."""
        self.aborted = True
        for rank in self.ranks:
            ray.kill(rank)


def _trainer(
    run_rank: Callable[[], None], nodes: list[dict[str, str]], gpus: float, storage: Path
) -> Any:
    """Not `TorchTrainer`: it only adds a process group, whose store listens on every interface."""
    os.environ |= {
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, which we would not use
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_TRAIN_METRICS_ENABLED": "0",
    }
    with gc_paused():
        from ray.train import RunConfig, ScalingConfig
        from ray.train.backend import Backend, BackendConfig

    class SharedGpus(Backend):
        share_cuda_visible_devices = True  # NCCL needs to see the GPUs of a node's other ranks

    class SharedGpusConfig(BackendConfig):
        backend_cls = SharedGpus

    return lean_trainer()(
        run_rank,
        backend_config=SharedGpusConfig(),
        scaling_config=ScalingConfig(
            num_workers=len(nodes),
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1},
            label_selector=nodes,
        ),
        run_config=RunConfig(name="ray_train", storage_path=str(storage)),
    )
