"""The driver's handle on one set of Ray workers: learner ranks, samplers and scorers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import ray

from ray_rlhf.cluster import Observer
from ray_rlhf.cluster.actors import DEATHS, GpuShare, RoleActor
from ray_rlhf.cluster.channel import CallEnded, Channel, RankCall, RankReply
from ray_rlhf.cluster.credentials import driver_secrets
from ray_rlhf.cluster.heartbeats import Beat, Heartbeats
from ray_rlhf.cluster.launcher import Launcher
from ray_rlhf.cluster.learner_rank import RANK_DIED, RankServer, run_rank
from ray_rlhf.cluster.nodes import live_nodes, node_selector, start_seconds
from ray_rlhf.cluster.services import (
    SERVICE_ACTOR,
    FileServer,
    KeyValueStore,
    ServiceActor,
    Services,
)
from ray_rlhf.cluster.watchdog import Watchdog
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RunError, WorkerLost
from ray_rlhf.core.internals.ray import is_restarting, ping
from ray_rlhf.planning.placement import Placement

_SHUTDOWN_SECONDS = 60
_POLL_SECONDS, _LISTEN_SECONDS = 0.2, 1.0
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
        self.ranks = sum(placement.role == "learner" for placement in placements)
        self.lock = threading.Lock()  # with staleness, several threads wait for workers
        self.failure: RunError | None = None  # after which the workers must be replaced
        self.calls, self.busy = 0, False  # to the ranks, and whether the latest is still open
        self.received = deque[RankReply | CallEnded]()
        self.reading: Any = None  # the open call for the heartbeats
        self.actors: dict[str, list[Any]] = {"rollout": [], "scorer": []}
        self.starting: list[Any] = []  # calls that return once a worker is running
        self.runs, self.idle, self.starts_vllm = 0, False, False
        self.created_at = self.starting_at = time.monotonic()

    def start(
        self, config: Config, settings: dict[str, Any], logs: Path, observer: Observer
    ) -> dict[str, Assignment]:
        """Start any workers that are missing, and have the actors load these settings by role."""
        self.runs, self.idle, self.config, self.observer = self.runs + 1, False, config, observer
        self.checked_at = self.healthy_at = time.monotonic()
        self.watchdog.watch(config)
        self.secrets = driver_secrets(config)
        self.starts_vllm = config.rollout.starts_vllm
        if self.runs == 1:
            self._start_learner(logs)
        code = ray.put(user_modules.current())
        assignments = {
            role: Assignment(self.runs, logs, self.services, code, ray.put(own))
            for role, own in settings.items()
        }
        self.post(RankServer.open, (assignments["learner"],))
        # Ray gives a worker the fullest GPU that has room, so with GPUs the roles start one by one.
        one_by_one = any(placement.gpus for placement in self.placements)
        for role in self.actors:
            while one_by_one and self.starting:
                ray.wait(self.starting, timeout=_POLL_SECONDS)
                self.check()
            self.actors[role] = self.actors[role] or self._start_actors(role)
            for actor in self.actors[role]:
                actor.load.remote(assignments[role])
        return assignments

    def post(self, method: Callable[..., Any], arguments: tuple[Any, ...], trial: int = 0) -> None:
        """Give the ranks a call. Any replies to an earlier one are no longer wanted."""
        self.check()
        self.calls, self.busy = self.calls + 1, True
        stored = [
            ray.put(RankCall(self.calls, method, arguments, trial))
        ]  # which the service only passes on
        self.services.submit(Channel.post, stored, self.ranks)

    def replies(self) -> Iterator[Any]:
        """What rank 0 returns or yields for the latest call."""
        while True:
            receiving = self.receiving
            while self.received:
                if (reply := self.received.popleft()).number != self.calls:
                    continue
                if isinstance(reply, RankReply):
                    yield reply.value
                    continue
                self.busy = False
                if reply.error:
                    raise reply.error
                return
            ray.wait([receiving], timeout=_POLL_SECONDS)
            self.check()

    def is_done(self, call: Any) -> bool:
        """Wait a moment for a call or a stream. If it takes longer, check on the workers."""
        done = bool(ray.wait([call], timeout=_POLL_SECONDS, fetch_local=False)[0])
        if not done:
            self.check()
        return done

    def fail(self, error: RunError) -> NoReturn:
        self.check()  # which may know the cause
        self.failure = error
        raise error

    def check(self) -> None:
        """Take the workers' events, and check their health. A failure is raised in every thread."""
        self.observer.check()
        with self.lock:
            if not self.failure:
                try:
                    self._receive()
                    self._check_health()
                except RunError as error:
                    self.failure = error
        if self.failure:
            raise self.failure

    def stop_learner(self) -> None:
        """Killing the service actor first would leave Ray Train's resources reserved."""
        with suppress(AttributeError):  # the learner was never started
            if self.idle:
                self.services.submit(Channel.post, None, self.ranks)
            else:
                self.services.submit(Launcher.abort)
            ray.wait([self.fitting], timeout=_SHUTDOWN_SECONDS)

    def _receive(self) -> None:
        if not ray.wait([self.receiving], timeout=0)[0]:
            return
        try:
            events = ray.get(self.receiving)
        except DEATHS:
            raise WorkerLost("the service actor died") from None
        if self.fit_returned and not events:
            events = [WorkerLost(RANK_DIED)]
        self._listen()
        for event in events:
            self.watchdog.moved()
            if isinstance(event, RunError):
                self._check_nodes()
                raise event
            if isinstance(event, str):
                self.observer.notify(event)
            else:
                self.received.append(event)

    def _listen(self) -> None:
        # A rank sends its own error before `fit` returns, so that error is received first.
        self.fit_returned = bool(ray.wait([self.fitting], timeout=0)[0])
        self.receiving = self.services.submit(Channel.receive, _LISTEN_SECONDS)

    def _heartbeats(self) -> dict[str, Beat]:
        """Empty if the answer takes long. The call then stays open."""
        self.reading = self.reading or self.services.submit(Heartbeats.read)
        try:
            beats = ray.get(self.reading, timeout=1)
        except ray.exceptions.GetTimeoutError:
            return {}
        except DEATHS:
            raise WorkerLost("the service actor died") from None
        self.reading = None
        return beats

    def _start_learner(self, logs: Path) -> None:
        here = node_selector(ray.get_runtime_context().get_node_id())
        environment = WorkerEnvironment(SERVICE_ACTOR, threads=1, cuda=False)
        classes = [Channel, KeyValueStore, FileServer, Launcher, Heartbeats]
        options = {"num_cpus": 0, "max_concurrency": 8 + 3 * len(self.placements)}
        actor = self._start(ServiceActor, here, environment, logs, classes, **options)
        services = self.services = Services(actor)
        ranks = [placement for placement in self.placements if placement.role == "learner"]
        environments = [self._environment(rank) for rank in ranks]
        nodes = [node_selector(rank.node.id) for rank in ranks]
        self.fitting = services.submit(
            Launcher.fit, lambda: run_rank(services, environments), nodes, ranks[0].gpus, logs
        )
        self.starting.append(started := services.submit(Launcher.wait_until_started))
        self.cleanup.callback(_free_ranks_resources, started)
        self._listen()

    def _start_actors(self, role: str) -> list[Any]:
        actors = []
        own = (placement for placement in self.placements if placement.role == role)
        for _, (first, *shards) in groupby(own, lambda member: member.number):
            shares = [self._start_at(shard, GpuShare, cpus=0) for shard in shards]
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
        peers = sum(peer.role == placement.role and not peer.shard for peer in self.placements)
        threads, cuda = max(self.cores // peers, 1), placement.gpus > 0
        return WorkerEnvironment(placement.name, threads, cuda, self.cache_models, self.secrets)

    def _check_health(self) -> None:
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
            late = self.starting and now > self.created_at + start_seconds(self.config)
            if late or now > self.healthy_at + _RESTART_SECONDS:
                raise WorkerLost("other work took a worker's resources")
            self.watchdog.tick(now)
            self.watchdog.hear(self._heartbeats())
            for name in self.watchdog.frozen():
                self.observer.say(self._replace(name))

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


def _free_ranks_resources(started: Any) -> None:
    """Train does this itself, unless its actors were killed, as when a node runs out of memory."""
    with suppress(ray.exceptions.RayError):
        ray.util.remove_placement_group(ray.get(started, timeout=0))
