"""The `Executor` that runs on Ray."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray

from ray_rlhf.cluster import Observer, nodes
from ray_rlhf.cluster.ray_workers import RayWorkers
from ray_rlhf.cluster.watchdog import Watchdog
from ray_rlhf.cluster.worker_group import WorkerGroup
from ray_rlhf.config.base import with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.core import hardware
from ray_rlhf.core.cores import core_count
from ray_rlhf.core.errors import ClusterBusy, InputError, first_line
from ray_rlhf.core.gpus import check_gpus
from ray_rlhf.core.records import Snapshot
from ray_rlhf.planning.allocation import allocated
from ray_rlhf.planning.placement import Placement, Worker, describe_needs, gpus_to_use, workers_of
from ray_rlhf.planning.plan import Plan
from ray_rlhf.planning.sizing import fit_to_hardware, still_fits

_scheduling = threading.Lock()  # two executors that looked for room at once would choose the same


class RayExecutor:
    """Finds room for a run's workers, starts them, and reuses them if the next run needs the same.

    `neighbours` is the number of other executors that share a node's cores. `workers: auto`
    leaves enough GPUs for `runs` runs at once.
    """

    def __init__(
        self,
        private: bool,
        say: Callable[[str], None],
        neighbours: int = 0,
        cache_models: bool = False,
        runs: int = 1,
    ) -> None:
        self.private, self.say, self.runs = private, say, runs
        self.neighbours, self.cache_models = neighbours, cache_models
        self.group: WorkerGroup | None = None
        self.workers: list[Worker] = []  # of that group
        self.watchdog = Watchdog()  # which outlives a group, to learn from its standstills

    def resolve(self, plan: Plan, check: Callable[[], None]) -> Plan:
        scorer = plan.config.scorer
        # A reward that is an object runs where it lives, unless the user asked for more than that.
        self.sends_rewards = scorer.workers not in (1, "auto") or scorer.gpus not in (0, "auto")
        rewards = plan.config.rewards if self.sends_rewards else []
        sent = {"a reward": rewards, "the algorithm": plan.config.algorithm}
        for name, settings in (*sent.items(), ("env", plan.config.env)):
            try:
                ray.cloudpickle.dumps(settings)
            except Exception as error:
                raise InputError(
                    f"{name} cannot be sent to Ray's workers ({first_line(error)}); name it as "
                    "file.py:name, or set cluster.inline=true"
                ) from None
        self.unresolved = plan.config
        self.gpus = gpus_to_use(plan.config, nodes.possible_nodes(), self.runs)
        config = allocated(plan.config, self.gpus)
        if not (self.group and self.group.idle and workers_of(config) == self.workers):
            nodes.check_fit(config)
            self.release()
            with ExitStack() as scheduling:
                placements = self._wait_for_room(config, check, scheduling)
                self.hardware = self._probe_ranks(placements, config)
        return fit_to_hardware(plan, self.hardware, self.gpus)

    def start(
        self, plan: Plan, start: Snapshot | None, logs: Path, observer: Observer
    ) -> RayWorkers:
        if self.group and not self.group.idle:
            self.release()
        if not self.group:
            plan, cores = self._reallocate(plan), self.hardware.threads // (1 + self.neighbours)
            with ExitStack() as scheduling:
                placements = self._wait_for_room(plan.config, observer.check, scheduling)
                self.workers = workers_of(plan.config)
                self.group = WorkerGroup(
                    placements, cores, self.cache_models, scheduling.pop_all(), self.watchdog
                )
        workers = RayWorkers(self.group, plan.config, self.sends_rewards)
        workers.start(plan, start, logs, observer)
        return workers

    def release(self, last: bool = False) -> None:
        if group := self.group:
            self.group = None
            with group.cleanup:
                if not (last and self.private):  # a private Ray is about to end anyway
                    group.stop_learner()

    def _wait_for_room(
        self, config: Config, check: Callable[[], None], scheduling: ExitStack
    ) -> list[Placement]:
        """Takes the scheduling lock, and leaves it to `scheduling` to release."""

        def pause() -> None:
            check()
            time.sleep(0.2)

        while not _scheduling.acquire(blocking=False):
            pause()
        scheduling.callback(_scheduling.release)
        return nodes.wait_for_room(config, self.say, pause)

    def _probe_ranks(self, placements: list[Placement], config: Config) -> hardware.Hardware:
        """What every rank has, since all must use one dtype and the same sizes."""
        if self.private:
            return hardware.probe(placements[0].gpus > 0)
        by_node = {
            placement.node.id: placement for placement in placements if placement.role == "learner"
        }
        with ThreadPoolExecutor(len(by_node)) as threads:
            found = threads.map(partial(self._probe, config=config), by_node.values())
            return hardware.weakest(list(found))

    def _probe(self, rank: Placement, config: Config) -> hardware.Hardware:
        """The hardware that this learner rank will have."""
        cpus = next(
            (node for node in nodes.live_nodes() if node.id == rank.node.id), rank.node
        ).cpus
        if rank.node.has_driver and not rank.gpus:
            return _probe_here(False, cpus)[0]
        where = {"num_gpus": rank.gpus, "label_selector": nodes.node_selector(rank.node.id)}
        task = ray.remote(_probe_here).options(num_cpus=0, **where)
        try:
            found, notes = ray.get(
                task.remote(rank.gpus > 0, cpus), timeout=nodes.start_seconds(config)
            )
        except ray.exceptions.GetTimeoutError:
            raise ClusterBusy(f"{rank.node.name} ran no task within cluster.wait_seconds") from None
        except InputError as error:
            raise InputError(f"on {rank.node.name}, {getattr(error, 'cause', error)}") from None
        for note in notes:
            self.say(f"On {rank.node.name}: {note}")
        return found

    def _reallocate(self, plan: Plan) -> Plan:
        """After a node is lost, choose `workers: auto` and `gpus: auto` for the remaining GPUs.

        If that would not fit, the plan stays as it is, and so waits for a new node.
        """
        gpus = gpus_to_use(self.unresolved, nodes.possible_nodes(), self.runs, at_least=self.gpus)
        if gpus in (0, self.gpus):
            return plan
        roles = allocated(self.unresolved, gpus).roles
        changes = {
            f"{name}.{key}": getattr(roles[name], key)
            for name in plan.config.roles
            for key in ("workers", "gpus")
        }
        config = with_values(plan.config, changes)
        if not still_fits(plan, config, self.hardware, self.gpus, nodes.possible_nodes()):
            self.say(f"The run does not fit on the {gpus} GPUs that the cluster has now")
            return plan
        self.say(f"With {gpus} GPUs, the run now takes {describe_needs(config)}")
        return replace(plan, config=config)


def _probe_here(gpus_allowed: bool, cpus: float) -> tuple[hardware.Hardware, list[str]]:
    """`cpus` is Ray's count for this node."""
    notes = check_gpus() if gpus_allowed else []
    return replace(hardware.probe(gpus_allowed), threads=min(core_count(), int(cpus))), notes
