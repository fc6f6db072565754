"""One start of the workers, who serve runs in turn. The driver owns them all, and ends them all."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.actors import RayWorkers, RoleActor
from ray_rlhf.cluster.inputs import Inputs
from ray_rlhf.cluster.nodes import live_nodes, pinned
from ray_rlhf.cluster.placement import Spot
from ray_rlhf.cluster.process import Assignment, Seat, own_secrets
from ray_rlhf.cluster.relay import Question, Relay
from ray_rlhf.cluster.trainer import Ended, Job
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import Lost, RunError
from ray_rlhf.records import Order, Snapshot
from ray_rlhf.training.plan import Plan

_WIND_UP_SECONDS = 60
_WATCH_SECONDS = 2
_RESTART_SECONDS = 120  # for an actor's process to be there again, before it loads anything


class Crew:
    def __init__(self, spots: list[Spot], cores: int, keeps: bool, turn: ExitStack) -> None:
        """`turn` keeps other crews from choosing places, until these workers have theirs."""
        self.spots, self.cores, self.keeps, self.turn = spots, cores, keeps, turn
        self.actors: dict[str, list[Any]] = {"rollout": [], "scorer": []}
        self.ending, self.began = ExitStack(), time.monotonic()
        self.ending.push(turn)
        self.unplaced: list[Any] = []  # calls that return once a worker has its place
        self.runs, self.idle, self.placing = 0, False, self.began

    def news(
        self, plan: Plan, start: Snapshot | None, logs: Path, ask: Callable[[], Order]
    ) -> Iterator[Any]:
        """What the loop of one run yields, and lines for the user."""
        self.runs, self.idle = self.runs + 1, False
        self.watched = self.whole = time.monotonic()
        # Only the scorers get the reward callables, and whatever those import.
        bare = Config.model_validate(plan.config.model_dump())
        inputs = Inputs.of(plan.config, rewards=False)
        settings = {
            "learner": (replace(plan, config=bare), inputs, start),
            "rollout": (bare, inputs),
            "scorer": (plan.config, Inputs.of(plan.config, rewards=True)),
        }
        if self.runs == 1:
            self._start_learner(logs)
        assign = partial(Assignment, self.runs, logs, self.relay)
        runs = {role: assign(ray.put(own)) for role, own in settings.items()}
        self._post("run", runs.pop("learner"))
        # Ray gives a worker the fullest card with room, so with cards each role waits its turn.
        in_turn, due = any(spot.gpus for spot in self.spots), list(self.actors)
        while not self.idle:
            self._watch(bare.cluster.wait_seconds)
            while due and not (in_turn and self.unplaced):
                role = due.pop(0)
                self.actors[role] = self.actors[role] or self._start_actors(role)
                for actor in self.actors[role]:
                    actor.load.remote(runs[role])
                if not due:
                    self._post("workers", [ray.put(RayWorkers(bare, self.actors, runs))])
            yield from self._next(ask)

    def wind_up(self) -> None:
        """Killing the relay at once would leave the learner's share of the cluster reserved."""
        with suppress(AttributeError):  # it had not started
            if self.idle:
                self.relay.post.remote(f"run {self.runs + 1}", None)
            else:
                self.relay.abort.remote()
            ray.wait([self.fitted], timeout=_WIND_UP_SECONDS)

    def _next(self, ask: Callable[[], Order]) -> Iterator[Any]:
        try:
            item = ray.get(self.relay.take.remote(0.2 if self.unplaced else 1.0))
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            raise Lost("the learner's relay died") from None
        if isinstance(item, RunError):
            self._check_nodes()
            raise item
        self.idle, order = isinstance(item, Ended), ask()
        if isinstance(item, Question):
            self.relay.answer.remote(order)
        elif item is not None and not self.idle:
            yield item

    def _post(self, what: str, value: Any) -> None:
        self.relay.post.remote(f"{what} {self.runs}", value, replaces=f"{what} {self.runs - 1}")

    def _start_learner(self, logs: Path) -> None:
        here = pinned(ray.get_runtime_context().get_node_id())
        seat, threads = Seat("ray_train", threads=1, cuda=False), 8 + 3 * len(self.spots)
        self.relay = self._start(Relay, here, seat, logs, num_cpus=0, max_concurrency=threads)
        ranks = [spot for spot in self.spots if spot.role == "learner"]
        job = Job(self.relay, [self._seat(spot) for spot in ranks], logs)
        nodes = [pinned(spot.node.id) for spot in ranks]
        self.fitted = self.relay.fit.remote(job, nodes, ranks[0].gpus)
        self.unplaced.append(self.relay.wait_for.remote("enrolled"))

    def _start_actors(self, role: str) -> list[Any]:
        actors = []
        for spot in (spot for spot in self.spots if spot.role == role):
            arguments = self._seat(spot), role
            options = {"num_cpus": 1, "num_gpus": spot.gpus, "max_restarts": -1}
            actors.append(self._start(RoleActor, pinned(spot.node.id), *arguments, **options))
            self.unplaced.append(actors[-1].__ray_ready__.remote())
        return actors

    def _start(self, kind: type, node: dict[str, str], *arguments: Any, **options: Any) -> Any:
        # Ray's head would keep a record of every call, and so grow with each step.
        options |= {"label_selector": node, "enable_task_events": False}
        actor = ray.remote(kind).options(**options).remote(*arguments)
        self.ending.callback(ray.kill, actor)
        return actor

    def _seat(self, spot: Spot) -> Seat:
        threads = max(self.cores // sum(one.role == spot.role for one in self.spots), 1)
        return Seat(spot.worker, threads, spot.gpus > 0, self.keeps, own_secrets())

    def _watch(self, wait_seconds: float) -> None:
        if self.unplaced:
            self.placing = time.monotonic()
            _, self.unplaced = ray.wait(self.unplaced, num_returns=len(self.unplaced), timeout=0)
        if (now := time.monotonic()) > self.watched + _WATCH_SECONDS:
            self.watched = now
            if now > self.placing + _WATCH_SECONDS:  # by now Ray's tables show what they took
                self.turn.close()
            self._check_nodes()
            ids = [actor._actor_id.hex() for role in self.actors.values() for actor in role]
            if all(ray._private.state.actors(one).get("State") != "RESTARTING" for one in ids):
                self.whole = now
            late = self.unplaced and now > self.began + max(wait_seconds, 600)
            if late or now > self.whole + _RESTART_SECONDS:
                raise Lost("other work took a worker's place")

    def _check_nodes(self) -> None:
        live = {node.id for node in live_nodes()}
        for spot in self.spots:
            if spot.node.id not in live:
                raise Lost(f"the node {spot.node.name} was lost")
