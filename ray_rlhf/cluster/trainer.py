"""The learner's ranks under Ray Train."""

import os
import traceback
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.process import Assignment, Seat
from ray_rlhf.errors import RunError
from ray_rlhf.importing import hurried


@dataclass(frozen=True)
class Job:
    relay: Any
    seats: list[Seat]  # one for each rank
    storage: Path  # for Train's own notes


class Ended:
    """A run's loop is over."""


def fit(job: Job, nodes: list[dict[str, str]], gpus: float) -> None:
    """Train does not retry: after a death the driver places and starts every worker anew."""
    os.environ |= {
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, which nothing listens to
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_TRAIN_METRICS_ENABLED": "0",
    }
    with hurried():
        from ray.train import RunConfig, ScalingConfig
        from ray.train.backend import Backend, BackendConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            """Without the one that starts a process for Ray's datasets, of which we have none."""
            callbacks = super()._create_default_callbacks()
            return [one for one in callbacks if type(one).__name__ != "DatasetsCallback"]

    class Cards(Backend):
        share_cuda_visible_devices = True  # NCCL needs to see the cards of a node's other ranks

    class Sharing(BackendConfig):
        backend_cls = Cards

    # TorchTrainer would add only a process group, whose store listens on every interface.
    Trainer(
        lambda: _learn(job),
        backend_config=Sharing(),
        scaling_config=ScalingConfig(
            num_workers=len(nodes),
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1},
            label_selector=nodes,
        ),
        run_config=RunConfig(name="ray_train", storage_path=str(job.storage)),
    ).fit()


def _learn(job: Job) -> None:
    from ray.train import get_context

    rank, relay = get_context().get_world_rank(), job.relay
    ray.get(relay.enrol.remote(ray.get_runtime_context().current_actor, len(job.seats)))
    try:
        _serve(job, rank)
    except RunError as error:  # Train would take it for a crash, and bury its message
        ray.get(relay.put.remote(error))
    except Exception:
        ray.get(relay.crashed.remote(rank, traceback.format_exc().rstrip()))


def _serve(job: Job, rank: int) -> None:
    """One run after another, until the driver has no more."""
    relay, ranks = job.relay, None
    for number in count(1):
        if not (run := ray.get(relay.wait_for.remote(f"run {number}"))):
            return
        job.seats[rank].take(run.logs)
        with hurried():
            from ray_rlhf.cluster.rendezvous import join_ranks

        ranks = ranks or join_ranks(relay, rank, len(job.seats))
        _loop(run, ranks)
        ranks.from_all(None)  # no rank still needs this run's entries on the relay's board
        if ranks.first:
            ray.get(relay.put.remote(Ended()))


def _loop(run: Assignment, ranks: Any) -> None:
    with hurried():
        from ray_rlhf.training import loop

    relay, (plan, inputs, start) = run.relay, ray.get(run.settings)
    plan = replace(plan, config=inputs.carried(plan.config, relay))
    plan.data.train.read_lines = lambda *where: ray.get(relay.read_lines.remote(*where))
    workers = ray.get(ray.get(relay.wait_for.remote(f"workers {run.number}"))[0])
    for news in loop.run(plan, workers, start, lambda: ray.get(relay.ask.remote()), ranks):
        ray.get(relay.put.remote(news))
