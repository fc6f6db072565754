"""What a learner rank does on Ray: it serves the driver's calls, for one run after another."""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from ray_rlhf.cluster.channel import CallEnded, Channel, RankCall, RankReply, forward_notices
from ray_rlhf.cluster.heartbeats import start_heartbeat
from ray_rlhf.cluster.launcher import Launcher
from ray_rlhf.cluster.services import Services
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.core.errors import RunError, WorkerLost
from ray_rlhf.core.importing import gc_paused
from ray_rlhf.core.records import PIECE_BYTES, FilePiece

RANK_DIED = "a learner rank died"


def run_rank(services: Services, environments: list[WorkerEnvironment]) -> None:
    """Errors go to the driver through the channel. Ray Train would bury their messages."""
    from ray.train import get_context

    number = get_context().get_world_rank()
    actor, group = ray.get_runtime_context().current_actor, ray.util.get_current_placement_group()
    services.call(Launcher.register, actor, group, len(environments))
    start_heartbeat(services, environments[number].name, also=partial(forward_notices, services))
    server = RankServer(services, environments, number)
    try:
        while stored := services.call(Channel.next_call, number):
            server.answer(ray.get(stored.pop()))
    except Exception as error:
        forward_notices(services)
        # When one rank dies, the others raise in their next collective.
        alive = isinstance(error, RunError) or services.call(Launcher.all_alive)
        services.call(Channel.send, server.reported(error) if alive else WorkerLost(RANK_DIED))


class RankServer:
    """Holds the run's `LearnerRank`, which gets every call but `open` and `close`."""

    def __init__(
        self, services: Services, environments: list[WorkerEnvironment], number: int
    ) -> None:
        self.services, self.environments, self.number = services, environments, number
        self.ranks: Any = None
        self.rank: Any = None

    def open(self, run: Assignment) -> None:
        self.environments[self.number].apply(run.logs)
        with gc_paused():
            from ray_rlhf.cluster.rendezvous import join_ranks
            from ray_rlhf.cluster.workers import build_rank
        services = self.services
        self.ranks = self.ranks or join_ranks(services, self.number, len(self.environments))
        user_modules.import_from(ray.get(run.code))
        config, input_files, options, start, tensors = ray.get(run.settings)
        config = input_files.localize(config, services)
        with TemporaryDirectory(prefix="ray-rlhf-") as scratch, gc_paused():
            start = start and replace(start, tensors=tensors.localize(services, Path(scratch)))
            rank = build_rank(config, options, start, self.ranks, ray.get, bool(run.trial))
        if run.trial:
            self.rank.add_trial(run.trial, rank)
        else:
            self.rank = rank

    def close(self, trial: int) -> None:
        if trial:
            self.rank.remove_trial(trial)
        else:
            rank, self.rank = self.rank, None
            rank.close()
        self.ranks.all_gather(None)  # the driver hears of it once every rank is done

    def answer(self, call: RankCall) -> None:
        """Raises if this rank cannot take another call."""
        error = None
        try:
            for value in self._values(call):
                self._send(RankReply(call.number, value))
                if isinstance(value, FilePiece) and len(value.data) == PIECE_BYTES:
                    self.services.call(Channel.wait_until_received)  # or the pieces would pile up
        except Exception as raised:
            if not self._survives(call):
                raise
            error = self.reported(raised)
        forward_notices(self.services)
        self._send(CallEnded(call.number, error))

    def reported(self, error: Exception) -> RunError:
        if isinstance(error, RunError):
            return error
        return RunError(f"learner-{self.number} failed:\n{traceback.format_exc().rstrip()}")

    def _survives(self, call: RankCall) -> bool:
        """A trial's fault harms no other, unless some rank may be waiting for a collective."""
        if call.trial and len(self.environments) == 1:
            return True
        rank = self.rank and (self.rank.trials.get(call.trial) if call.trial else self.rank)
        return bool(rank and rank.sound)

    def _values(self, call: RankCall) -> Iterator[Any]:
        if call.method in (RankServer.open, RankServer.close):
            return iter([call.method(self, *call.arguments)])
        rank = self.rank.trials[call.trial] if call.trial else self.rank
        return rank.serve(call.method, call.arguments)

    def _send(self, event: RankReply | CallEnded) -> None:
        if not self.number:
            self.services.call(Channel.send, event)


def stored_weights(rank: Any, version: Any) -> list[ray.ObjectRef]:
    """A call that puts the weights in the object store, from where the samplers take them."""
    weights = rank.weights(version)
    return [ray.put(weights)] if rank.ranks.is_main else []
