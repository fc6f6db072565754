"""What a learner rank does on Ray: it runs the training loop for one run after another."""

import traceback
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from ray_rlhf.cluster.channel import Channel, RunEnded
from ray_rlhf.cluster.file_server import FileServer
from ray_rlhf.cluster.heartbeats import start_heartbeat
from ray_rlhf.cluster.kv_store import KeyValueStore
from ray_rlhf.cluster.launcher import Launcher
from ray_rlhf.cluster.services import Services
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.errors import RunError, WorkerLost
from ray_rlhf.importing import gc_paused
from ray_rlhf.records import PIECE_BYTES, FilePiece

RANK_DIED = "a learner rank died"


def run_rank(services: Services, environments: list[WorkerEnvironment]) -> None:
    """Errors go to the driver through the channel. Ray Train would bury their messages."""
    from ray.train import get_context

    rank = get_context().get_world_rank()
    services.call(Launcher.register, ray.get_runtime_context().current_actor, len(environments))
    start_heartbeat(services, environments[rank].name)
    try:
        _serve_runs(services, environments, rank)
    except RunError as error:
        services.call(Channel.send, error)
    except Exception:
        report = f"learner-{rank} failed:\n{traceback.format_exc().rstrip()}"
        # When one rank dies, the others raise in their next collective.
        alive = services.call(Launcher.all_alive)
        services.call(Channel.send, RunError(report) if alive else WorkerLost(RANK_DIED))


def _serve_runs(services: Services, environments: list[WorkerEnvironment], rank: int) -> None:
    ranks = None
    for number in count(1):
        if not (run := services.call(KeyValueStore.get, f"run {number}")):
            return
        environments[rank].apply(run.logs)
        with gc_paused():
            from ray_rlhf.cluster.rendezvous import join_ranks
        ranks = ranks or join_ranks(services, rank, len(environments))
        _train(run, ranks)
        ranks.all_gather(None)  # a barrier: the driver may now drop this run's keys
        if ranks.is_main:
            services.call(Channel.send, RunEnded())


def _train(run: Assignment, ranks: Any) -> None:
    with gc_paused():
        from ray_rlhf.training import loop

    user_modules.import_from(ray.get(run.code))
    services, (plan, input_files, start, tensors) = run.services, ray.get(run.settings)
    plan = replace(plan, config=input_files.localize(plan.config, services))
    plan.data.train.read_lines = partial(services.call, FileServer.read_lines)
    workers = ray.get(services.call(KeyValueStore.get, f"workers {run.number}")[0])
    next_command = partial(services.call, Channel.request_command)
    with TemporaryDirectory(prefix="ray-rlhf-") as scratch:
        start = start and replace(start, tensors=tensors.localize(services, Path(scratch)))
        for event in loop.run(plan, workers, start, next_command, ranks):
            services.call(Channel.send, event)
            if isinstance(event, FilePiece) and len(event.data) == PIECE_BYTES:
                next_command()  # which waits for the driver, so that pieces do not pile up
