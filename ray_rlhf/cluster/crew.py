"""One start of a run's workers. The driver owns them all, and ends them all."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.actors import RayWorkers, RoleActor
from ray_rlhf.cluster.inputs import Inputs
from ray_rlhf.cluster.nodes import live_nodes, pinned
from ray_rlhf.cluster.placement import Spot
from ray_rlhf.cluster.process import Seat, own_secrets
from ray_rlhf.cluster.relay import Ended, Relay
from ray_rlhf.cluster.trainer import Job
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import Lost, RunError
from ray_rlhf.records import Snapshot
from ray_rlhf.training.plan import Plan

_WIND_UP_SECONDS = 60
_WATCH_SECONDS = 2
_RESTART_SECONDS = 120  # for an actor's process to be there again, before it loads anything


class Crew:
    def __init__(self, plan: Plan, spots: list[Spot], logs: Path, cores: int) -> None:
        self.plan, self.spots, self.logs, self.cores = plan, spots, logs, cores
        # Only the scorers get the reward callables, and whatever those import.
        self.bare = Config.model_validate(plan.config.model_dump())
        self.actors: dict[str, list[Any]] = {"rollout": [], "scorer": []}
        self.ending, self.began = ExitStack(), time.monotonic()
        self.unplaced: list[Any] = []  # calls that return once a worker has its place
        self.watched = self.whole = self.began

    def news(self, start: Snapshot | None, stopping: Callable[[], bool]) -> Iterator[Any]:
        """What the loop yields, and lines for the user."""
        self._start_learner(start)
        # Ray gives a worker the fullest card with room, so with cards each role waits its turn.
        in_turn, due = any(spot.gpus for spot in self.spots), list(self.actors)
        while True:
            self._watch()
            while due and not (in_turn and self.unplaced):
                self._start_actors(due.pop(0))
                if not due:
                    workers = ray.put(RayWorkers(self.bare, self.actors, self.relay))
                    self.relay.post.remote("workers", [workers])
            try:
                item = ray.get(self.relay.take.remote(stopping()))
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                raise Lost("the learner's relay died") from None
            if isinstance(item, RunError):
                self._check_nodes()
                raise item
            if isinstance(item, Ended):
                return
            if item is not None:
                yield item

    def wind_up(self) -> None:
        """Killing the relay at once would leave the learner's share of the cluster reserved."""
        with suppress(AttributeError):  # it had not started
            self.relay.abort.remote()
            ray.wait([self.fitted], timeout=_WIND_UP_SECONDS)

    def _start_learner(self, start: Snapshot | None) -> None:
        here = pinned(ray.get_runtime_context().get_node_id())
        seat = Seat(self.logs / "ray_train.log", threads=1, cuda=False)
        threads = 8 + 3 * len(self.spots)
        self.relay = self._start(Relay, here, seat, num_cpus=0, max_concurrency=threads)
        ranks = [spot for spot in self.spots if spot.role == "learner"]
        inputs = Inputs.of(self.plan.config, rewards=False)
        work = ray.put((replace(self.plan, config=self.bare), inputs, start))
        job = Job(self.relay, [self._seat(spot) for spot in ranks], work)
        nodes = [pinned(spot.node.id) for spot in ranks]
        self.fitted = self.relay.fit.remote(job, nodes, ranks[0].gpus)
        self.unplaced.append(self.relay.wait_for.remote("enrolled"))

    def _start_actors(self, role: str) -> None:
        config = self.plan.config if role == "scorer" else self.bare
        inputs = Inputs.of(config, rewards=role == "scorer")
        for spot in (spot for spot in self.spots if spot.role == role):
            arguments = self._seat(spot), role, config, inputs, self.relay
            options = {"num_cpus": 1, "num_gpus": spot.gpus, "max_restarts": -1}
            actor = self._start(RoleActor, pinned(spot.node.id), *arguments, **options)
            self.actors[role].append(actor)
            self.unplaced.append(actor.__ray_ready__.remote())
            actor.load.remote()

    def _start(self, kind: type, node: dict[str, str], *arguments: Any, **options: Any) -> Any:
        actor = ray.remote(kind).options(label_selector=node, **options).remote(*arguments)
        self.ending.callback(ray.kill, actor)
        return actor

    def _seat(self, spot: Spot) -> Seat:
        threads = max(self.cores // int(self.bare.roles[spot.role].workers), 1)
        return Seat(self.logs / f"{spot.worker}.log", threads, spot.gpus > 0, own_secrets())

    def _watch(self) -> None:
        if self.unplaced:
            _, self.unplaced = ray.wait(self.unplaced, num_returns=len(self.unplaced), timeout=0)
        if (now := time.monotonic()) > self.watched + _WATCH_SECONDS:
            self.watched = now
            self._check_nodes()
            ids = [actor._actor_id.hex() for role in self.actors.values() for actor in role]
            if all(ray._private.state.actors(one).get("State") != "RESTARTING" for one in ids):
                self.whole = now
            late = self.unplaced and now > self.began + max(self.bare.cluster.wait_seconds, 600)
            if late or now > self.whole + _RESTART_SECONDS:
                raise Lost("other work took a worker's place")

    def _check_nodes(self) -> None:
        live = {node.id for node in live_nodes()}
        for spot in self.spots:
            if spot.node.id not in live:
                raise Lost(f"the node {spot.node.name} was lost")
