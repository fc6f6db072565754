"""The learner's ranks under Ray Train."""

import os
import traceback
from dataclasses import dataclass, replace
from typing import Any

import ray

from ray_rlhf.cluster.process import Seat
from ray_rlhf.errors import RunError


@dataclass(frozen=True)
class Job:
    relay: Any
    seats: list[Seat]  # one for each rank
    # In the object store, so that only the ranks import what it needs: plan, inputs, snapshot.
    work: Any


def fit(job: Job, nodes: list[dict[str, str]], gpus: float) -> None:
    """Train does not retry: after a death the driver places and starts every worker anew."""
    os.environ |= {
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, which nothing listens to
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }
    from ray.train import RunConfig, ScalingConfig
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Cards(Backend):
        share_cuda_visible_devices = True  # NCCL needs to see the cards of a node's other ranks

    class Sharing(BackendConfig):
        backend_cls = Cards

    # TorchTrainer would add only a process group, whose store listens on every interface.
    DataParallelTrainer(
        lambda: _learn(job),
        backend_config=Sharing(),
        scaling_config=ScalingConfig(
            num_workers=len(nodes),
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1},
            label_selector=nodes,
        ),
        run_config=RunConfig(name="ray_train", storage_path=str(job.seats[0].log.parent)),
    ).fit()


def _learn(job: Job) -> None:
    from ray.train import get_context

    rank, relay = get_context().get_world_rank(), job.relay
    job.seats[rank].take()
    ray.get(relay.enrol.remote(ray.get_runtime_context().current_actor, len(job.seats)))
    try:
        _loop(job, rank)
    except RunError as error:  # Train would take it for a crash, and bury its message
        ray.get(relay.put.remote(error))
    except Exception:
        ray.get(relay.crashed.remote(rank, traceback.format_exc().rstrip()))


def _loop(job: Job, rank: int) -> None:
    from ray_rlhf.cluster.rendezvous import join_ranks
    from ray_rlhf.training import loop

    relay, (plan, inputs, start) = job.relay, ray.get(job.work)
    ranks = join_ranks(relay, rank, len(job.seats))
    plan = replace(plan, config=inputs.carried(plan.config, relay))
    plan.data.train.read_lines = lambda *where: ray.get(relay.read_lines.remote(*where))
    workers = ray.get(relay.wait_for.remote("workers"))[0]
    for news in loop.run(
        plan, ray.get(workers), start, lambda: ray.get(relay.stopping.remote()), ranks
    ):
        ray.get(relay.put.remote(news))
