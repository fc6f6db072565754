"""Running a run's roles on Ray, or inline in this process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    from ray_rlhf.cluster.workers import Workers
    from ray_rlhf.config.settings import Config
    from ray_rlhf.core.hardware import Hardware
    from ray_rlhf.core.records import Snapshot
    from ray_rlhf.planning.plan import Plan


class Observer(Protocol):
    """Whoever waits for the workers."""

    def check(self) -> None:
        """Called now and then during a wait, from any thread. It may raise to end the wait."""

    def say(self, line: str) -> None:
        """Tell the user what has happened to a worker."""

    def notify(self, text: str) -> None:
        """Tell the user a worker's notice, unless it was told before."""


class Executor(Protocol):
    """Starts a run's workers somewhere."""

    # What the latest `resolve` chose for.
    hardware: Hardware
    gpus: int

    def resolve(self, plan: Plan, check: Callable[[], None]) -> Plan:
        """Choose every `auto` for this hardware. Raises if the run cannot fit.

        `check` is called during a wait for room.
        """

    def start(self, plan: Plan, start: Snapshot | None, logs: Path, observer: Observer) -> Workers:
        """Returns once the workers have loaded. Any call may raise `WorkerLost`."""

    def release(self, last: bool = False) -> None:
        """End the workers' processes, which otherwise stay up for the next run."""


@contextmanager
def open_executor(config: Config, say: Callable[[str], None]) -> Iterator[Executor]:
    with open_executors([config], say, most=1, cache_models=False) as (executor,):
        yield executor


@contextmanager
def open_executors(
    configs: list[Config],
    say: Callable[[str], None],
    most: int,
    cache_models: bool,
    without_gpus: int = 1,
) -> Iterator[list[Executor]]:
    """As many executors as the cluster has room for, up to `most`. Each can run any of the configs.

    A private Ray with no GPUs has no natural limit, so it gets `without_gpus` executors.
    """
    _check_vllm(configs)
    if configs[0].cluster.inline:
        from ray_rlhf.cluster.inline import InlineExecutor

        yield [InlineExecutor()]
        return

    from ray_rlhf.cluster.session import ray_session
    from ray_rlhf.core import hardware
    from ray_rlhf.planning.allocation import allocated
    from ray_rlhf.planning.placement import Node, gpus_to_use, runs_at_once, workers_of

    def laid_out(nodes: list[Node]) -> list[Config]:
        return [allocated(config, gpus_to_use(config, nodes, most)) for config in configs]

    def fitting(nodes: list[Node]) -> int:
        return min(runs_at_once(config, nodes, most) for config in laid_out(nodes))

    gpus = hardware.gpu_count()
    here = [Node("this machine", math.inf, gpus)]
    shares = {worker[:2]: worker.gpus for config in laid_out(here) for worker in workers_of(config)}
    cpus = len(shares) * (fitting(here) if any(shares.values()) else min(without_gpus, most))
    with ray_session(configs[0].cluster.address, cpus, gpus) as private, ExitStack() as stack:
        from ray_rlhf.cluster.nodes import check_fit, possible_nodes
        from ray_rlhf.cluster.ray_executor import RayExecutor

        for config in laid_out(possible_nodes()):
            check_fit(config)
        count = fitting(possible_nodes())
        neighbours = (count - 1) // max(sum(node.cpus > 0 for node in possible_nodes()), 1)
        executors: list[Executor] = [
            RayExecutor(private, say, neighbours, cache_models, most) for _ in range(count)
        ]
        for executor in executors:
            stack.callback(executor.release, last=True)
        yield executors


def _check_vllm(configs: list[Config]) -> None:
    from ray_rlhf.cluster.session import cluster_given
    from ray_rlhf.config.vllm import uses_vllm

    for config in filter(uses_vllm, configs):
        from ray_rlhf.planning.vllm import check_vllm

        check_vllm(config, config.cluster.inline or not cluster_given(config.cluster.address))
