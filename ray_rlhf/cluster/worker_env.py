"""Setting up a Ray worker's process: its log file, threads, GPUs and credentials."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.credentials import use_secrets
from ray_rlhf.core import heap
from ray_rlhf.models.loading import cache
from ray_rlhf.store.locks import register_worker


@dataclass(frozen=True)
class Assignment:
    """What the workers of one role need to know about one run."""

    number: int  # of the run, among those that the worker group has served
    logs: Path
    services: Any
    code: Any  # an object ref of the snapshot of the user's modules
    settings: Any  # an object ref, so that a process which only passes it on need not unpickle it
    trial: int = 0  # its number in the batch that the run hosts; 0 for the run itself


@dataclass(frozen=True)
class WorkerEnvironment:
    name: str
    threads: int
    cuda: bool
    cache_models: bool = False
    # These do not go through Ray's runtime environment, which its dashboard and logs show.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def apply(self, logs: Path, more_gpus: Sequence[Any] = ()) -> None:
        """Call this at the start of each run, and the first time before torch is imported.

        `more_gpus` are those that other actors hold for this one.
        """
        heap.release_unused()
        if self.cache_models:
            cache.enable()
        if logs.is_dir():  # on another node, the output goes to Ray's own logs
            with suppress(OSError), (logs / f"{self.name}.log").open("ab") as log:
                for descriptor in (1, 2):
                    os.dup2(log.fileno(), descriptor)
            register_worker(logs.parent)
        sys.stdout, sys.stderr = _log_stream(1), _log_stream(2)
        node, gpus = ray.get_runtime_context().get_node_id(), [*ray.get_gpu_ids(), *more_gpus]
        print(f"process {os.getpid()} on node {node[:6]} with GPUs {gpus}")
        use_secrets(self.secrets)
        if more_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        if not self.cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to a worker that has none
        # Ray gives a worker one thread. The roles take turns, so each may use all the cores.
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        # Idle threads spin just long enough to bridge two operations. Spinning longer would take
        # cores from the other roles when they overlap.
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _log_stream(descriptor: int) -> io.TextIOWrapper:
    """While the disk is full, what a worker prints is dropped, and raises no error."""
    file = _LossyFile(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True)
