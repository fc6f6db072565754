"""The driver's handle on one set of Ray workers: learner ranks, samplers and scorers."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster.actors import DEATHS, GpuShare, RayWorkers, RoleActor
from ray_rlhf.cluster.channel import Channel, CommandRequest, RunEnded
from ray_rlhf.cluster.credentials import driver_secrets
from ray_rlhf.cluster.file_server import FileServer
from ray_rlhf.cluster.heartbeats import Heartbeats
from ray_rlhf.cluster.input_files import DriverFile, InputFiles
from ray_rlhf.cluster.kv_store import KeyValueStore
from ray_rlhf.cluster.launcher import Launcher
from ray_rlhf.cluster.learner_rank import RANK_DIED, run_rank
from ray_rlhf.cluster.nodes import live_nodes, node_selector, start_seconds
from ray_rlhf.cluster.placement import Placement
from ray_rlhf.cluster.services import SERVICE_ACTOR, ServiceActor, Services
from ray_rlhf.cluster.watchdog import Watchdog
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError, WorkerLost
from ray_rlhf.internals.ray import is_restarting, ping
from ray_rlhf.records import Command, Snapshot
from ray_rlhf.training.plan import Plan

_SHUTDOWN_SECONDS = 60
_HEALTH_CHECK_SECONDS = 2
_RESTART_SECONDS = 120  # for a dead actor's new process to start, not counting its model


class WorkerGroup:
    """Starts workers at the given placements, and serves one run after another on them.

    The driver owns every actor, so they all end if it dies. `scheduling` holds a lock that stops
    other groups from looking for room, and is closed once these workers have their resources.
    """

    def __init__(
        self,
        placements: list[Placement],
        cores: int,
        cache_models: bool,
        scheduling: ExitStack,
        watchdog: Watchdog,
    ) -> None:
        self.placements, self.cores, self.cache_models = placements, cores, cache_models
        self.scheduling, self.cleanup = scheduling, ExitStack()
        self.cleanup.push(scheduling)
        self.watchdog = watchdog
        self.asked: dict[Any, Any] = {}  # the open call to each of the services' methods
        self.actors: dict[str, list[Any]] = {"rollout": [], "scorer": []}
        self.starting: list[Any] = []  # calls that return once a worker is running
        self.runs, self.idle, self.starts_vllm = 0, False, False
        self.created_at = self.starting_at = time.monotonic()

    def run(
        self, plan: Plan, start: Snapshot | None, logs: Path, next_command: Callable[[], Command]
    ) -> Iterator[Any]:
        """Yield the training loop's events, and lines for the user."""
        self.runs, self.idle = self.runs + 1, False
        self.checked_at = self.healthy_at = time.monotonic()
        self.watchdog.watch(plan.config)
        self.secrets = driver_secrets(plan.config)
        self.starts_vllm = plan.config.rollout.starts_vllm
        # Code that is held in memory, and whatever it imports, goes only to the role that calls it.
        config, files = plan.config, partial(InputFiles.of, plan.config)
        bare = Config.model_validate(config.model_dump())
        with_env = bare.model_copy(update={"env": config.env})
        learner = (bare if config.rollout.workers else with_env).model_copy(
            update={"algorithm": config.algorithm}
        )
        tensors = start and DriverFile.of(start.tensors)
        settings = {
            "learner": (replace(plan, config=learner), files("learner"), start, tensors),
            "rollout": (with_env, files("rollout")),
            "scorer": (with_env.model_copy(update={"rewards": config.rewards}), files("scorer")),
        }
        if self.runs == 1:
            self._start_learner(logs)
        assign = partial(
            Assignment, self.runs, logs, self.services, ray.put(user_modules.current())
        )
        assignments = {role: assign(ray.put(own)) for role, own in settings.items()}
        self._publish("run", assignments.pop("learner"))
        # Ray gives a worker the fullest GPU that has room, so with GPUs the roles start one by one.
        one_by_one, roles = any(one.gpus for one in self.placements), list(self.actors)
        while not self.idle:
            yield from self._check_health(bare)
            while roles and not (one_by_one and self.starting):
                role = roles.pop(0)
                self.actors[role] = self.actors[role] or self._start_actors(role)
                for actor in self.actors[role]:
                    actor.load.remote(assignments[role])
                if not roles:  # in a list, or Ray would resolve the ref in the service actor
                    self._publish("workers", [ray.put(RayWorkers(bare, self.actors, assignments))])
            yield from self._receive(next_command)

    def stop_learner(self) -> None:
        """Killing the service actor first would leave Ray Train's resources reserved."""
        with suppress(AttributeError):  # the learner was never started
            if self.idle:
                self.services.submit(KeyValueStore.set, f"run {self.runs + 1}", None)
            else:
                self.services.submit(Launcher.abort)
            ray.wait([self.fitting], timeout=_SHUTDOWN_SECONDS)

    def _receive(self, next_command: Callable[[], Command]) -> Iterator[Any]:
        if Channel.receive not in self.asked:
            # A rank sends its own error before `fit` returns, so that error is received first.
            self.fit_returned = bool(ray.wait([self.fitting], timeout=0)[0])
        event = self._ask(Channel.receive, 0.2 if self.starting else 1.0, seconds=2)
        if event is not None:
            self.watchdog.moved()
        elif self.fit_returned and Channel.receive not in self.asked:
            event = WorkerLost(RANK_DIED)
        if isinstance(event, RunError):
            self._check_nodes()
            raise event
        self.idle, command = isinstance(event, RunEnded), next_command()
        if isinstance(event, CommandRequest):
            self.services.submit(Channel.send_command, command)
        elif event is not None and not self.idle:
            yield event

    def _ask(self, method: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
        """A service's answer, or None if it takes longer. The call then stays open."""
        if method not in self.asked:
            self.asked[method] = self.services.submit(method, *arguments)
        try:
            answer = ray.get(self.asked[method], timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return None
        except DEATHS:
            raise WorkerLost("the service actor died") from None
        del self.asked[method]
        return answer

    def _publish(self, name: str, value: Any) -> None:
        key, previous = f"{name} {self.runs}", f"{name} {self.runs - 1}"
        self.services.submit(KeyValueStore.set, key, value, previous)

    def _start_learner(self, logs: Path) -> None:
        here = node_selector(ray.get_runtime_context().get_node_id())
        environment = WorkerEnvironment(SERVICE_ACTOR, threads=1, cuda=False)
        classes = [Channel, KeyValueStore, FileServer, Launcher, Heartbeats]
        options = {"num_cpus": 0, "max_concurrency": 8 + 3 * len(self.placements)}
        actor = self._start(ServiceActor, here, environment, logs, classes, **options)
        services = self.services = Services(actor)
        ranks = [one for one in self.placements if one.role == "learner"]
        environments = [self._environment(rank) for rank in ranks]
        nodes = [node_selector(rank.node.id) for rank in ranks]
        self.fitting = services.submit(
            Launcher.fit, lambda: run_rank(services, environments), nodes, ranks[0].gpus, logs
        )
        self.starting.append(services.submit(Launcher.wait_until_started))

    def _start_actors(self, role: str) -> list[Any]:
        actors = []
        own = (one for one in self.placements if one.role == role)
        for _, (first, *shards) in groupby(own, lambda one: one.number):
            shares = [self._start_at(one, GpuShare, cpus=0) for one in shards]
            actors.append(self._start_at(first, RoleActor, self._environment(first), role, shares))
        self.cleanup.callback(self._close, actors)
        return actors

    def _start_at(self, placement: Placement, cls: type, *arguments: Any, cpus: int = 1) -> Any:
        options = {"num_cpus": cpus, "num_gpus": placement.gpus, "max_restarts": -1}
        actor = self._start(cls, node_selector(placement.node.id), *arguments, **options)
        self.starting.append(ping(actor))
        return actor

    def _close(self, actors: list[Any]) -> None:
        """A vLLM server that is killed with its actor would leave its shared memory behind."""
        if self.idle and self.starts_vllm and actors:
            closing = [actor.close.remote() for actor in actors]
            ray.wait(closing, num_returns=len(closing), timeout=_SHUTDOWN_SECONDS)

    def _start(self, cls: type, node: dict[str, str], *arguments: Any, **options: Any) -> Any:
        # With task events, Ray's head would store a record of every call and grow with each step.
        options |= {"label_selector": node, "enable_task_events": False}
        actor = ray.remote(cls).options(**options).remote(*arguments)
        self.cleanup.callback(ray.kill, actor)
        return actor

    def _environment(self, placement: Placement) -> WorkerEnvironment:
        peers = sum(one.role == placement.role and not one.shard for one in self.placements)
        threads, cuda = max(self.cores // peers, 1), placement.gpus > 0
        return WorkerEnvironment(placement.name, threads, cuda, self.cache_models, self.secrets)

    def _check_health(self, config: Config) -> Iterator[str]:
        if self.starting:
            self.starting_at = time.monotonic()
            _, self.starting = ray.wait(self.starting, num_returns=len(self.starting), timeout=0)
        if (now := time.monotonic()) > self.checked_at + _HEALTH_CHECK_SECONDS:
            self.checked_at = now
            if now > self.starting_at + _HEALTH_CHECK_SECONDS:
                self.scheduling.close()  # by now Ray's tables show the resources as taken
            self._check_nodes()
            if not any(is_restarting(actor) for role in self.actors.values() for actor in role):
                self.healthy_at = now
            late = self.starting and now > self.created_at + start_seconds(config)
            if late or now > self.healthy_at + _RESTART_SECONDS:
                raise WorkerLost("other work took a worker's resources")
            self.watchdog.tick(now)
            self.watchdog.hear(self._ask(Heartbeats.read, seconds=1) or {})
            yield from map(self._replace, self.watchdog.frozen())

    def _replace(self, name: str) -> str:
        """Ray restarts a sampler or a scorer. Any other takes the whole group with it."""
        cause = f"{name} has been frozen for {self.watchdog.seconds:g} s"
        role, _, number = name.partition("-")
        if name == SERVICE_ACTOR:
            ray.kill(self.services.actor)
        if role not in self.actors:
            raise WorkerLost(cause)
        ray.kill(self.actors[role][int(number)], no_restart=False)
        return f"{cause}, and is being replaced"

    def _check_nodes(self) -> None:
        live = {node.id for node in live_nodes()}
        for placement in self.placements:
            if placement.node.id not in live:
                raise WorkerLost(f"the node {placement.node.name} was lost")
