"""Running a run's roles on Ray, or inline in this process."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    from ray_rlhf.config.settings import Config
    from ray_rlhf.records import Command, Event, Snapshot
    from ray_rlhf.training.plan import Plan


class Host(Protocol):
    """Runs the training loop somewhere: a plan goes in, and the loop's events come out.

    `next_command` returns what the driver wants the loop to do after the current step.
    """

    def resolve(self, plan: Plan, next_command: Callable[[], Command]) -> Plan:
        """Choose every `auto` for this hardware. Raises if the run cannot fit."""

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, next_command: Callable[[], Command]
    ) -> Generator[Event, None, None]:
        """Yield the loop's events. Raises `WorkerLost` if the run must restart."""

    def release(self, last: bool = False) -> None:
        """End the workers, which otherwise stay up for the next run."""


@contextmanager
def open_host(config: Config, say: Callable[[str], None]) -> Iterator[Host]:
    with open_hosts([config], say, most=1, cache_models=False) as (host,):
        yield host


@contextmanager
def open_hosts(
    configs: list[Config],
    say: Callable[[str], None],
    most: int,
    cache_models: bool,
    without_gpus: int = 1,
) -> Iterator[list[Host]]:
    """As many hosts as the cluster has room for, up to `most`. Each can run any of the configs.

    A private Ray with no GPUs has no natural limit, so it gets `without_gpus` hosts.
    """
    _check_vllm(configs)
    if configs[0].cluster.inline:
        from ray_rlhf.cluster.inline import InlineHost

        yield [InlineHost()]
        return

    from ray_rlhf import hardware
    from ray_rlhf.cluster.placement import Node, gpus_to_use, runs_at_once, workers_of
    from ray_rlhf.cluster.session import ray_session
    from ray_rlhf.training.allocation import allocated

    def laid_out(nodes: list[Node]) -> list[Config]:
        return [allocated(config, gpus_to_use(config, nodes, most)) for config in configs]

    def fitting(nodes: list[Node]) -> int:
        return min(runs_at_once(config, nodes, most) for config in laid_out(nodes))

    gpus = hardware.gpu_count()
    here = [Node("this machine", math.inf, gpus)]
    shares = {one[:2]: one.gpus for config in laid_out(here) for one in workers_of(config)}
    cpus = len(shares) * (fitting(here) if any(shares.values()) else min(without_gpus, most))
    with ray_session(configs[0].cluster.address, cpus, gpus) as private, ExitStack() as stack:
        from ray_rlhf.cluster.host import RayHost
        from ray_rlhf.cluster.nodes import check_fit, possible_nodes

        for config in laid_out(possible_nodes()):
            check_fit(config)
        count = fitting(possible_nodes())
        neighbours = (count - 1) // max(sum(node.cpus > 0 for node in possible_nodes()), 1)
        hosts: list[Host] = [
            RayHost(private, say, neighbours, cache_models, most) for _ in range(count)
        ]
        for host in hosts:
            stack.callback(host.release, last=True)
        yield hosts


def _check_vllm(configs: list[Config]) -> None:
    from ray_rlhf.cluster.session import cluster_given
    from ray_rlhf.config.vllm import uses_vllm

    for config in filter(uses_vllm, configs):
        from ray_rlhf.planning.vllm import check_vllm

        check_vllm(config, config.cluster.inline or not cluster_given(config.cluster.address))
