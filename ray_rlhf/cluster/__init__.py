"""Where a run's roles live: on Ray, or inline. No other package imports Ray."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    from ray_rlhf.config.settings import Config
    from ray_rlhf.records import News, Order, Snapshot
    from ray_rlhf.training.plan import Plan


class Host(Protocol):
    def resolve(self, plan: Plan, ask: Callable[[], Order]) -> Plan:
        """The plan with every `auto` chosen for this hardware, if it fits here."""

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, ask: Callable[[], Order]
    ) -> Generator[News, None, None]:
        """What the loop yields; `Lost` if it has to start again."""

    def release(self, last: bool = False) -> None:
        """End the workers, which otherwise stay for the next run."""


@contextmanager
def hosting(config: Config, say: Callable[[str], None]) -> Iterator[Host]:
    with hosts([config], say, most=1, keeps=False) as (host,):
        yield host


@contextmanager
def hosts(
    configs: list[Config], say: Callable[[str], None], most: int, keeps: bool, on_cpus: int = 1
) -> Iterator[list[Host]]:
    """As many as there is room for, where each may run any of these settings.

    A private Ray without cards has no measure of room, and makes it for `on_cpus` of them.
    """
    if configs[0].cluster.inline:
        from ray_rlhf.cluster.inline import InlineHost

        yield [InlineHost()]
        return
    from ray_rlhf import hardware
    from ray_rlhf.cluster.placement import Node, runs_at_once, wanted
    from ray_rlhf.cluster.session import ray_session
    from ray_rlhf.config.layout import divided

    cards = hardware.cards()
    workers = {worker[:2]: worker[2] for one in configs for worker in wanted(divided(one, cards))}

    def fitting(nodes: list[Node], cards: int) -> int:
        return min(runs_at_once(divided(one, cards), nodes, most) for one in configs)

    here = Node("this machine", math.inf, cards)
    cpus = len(workers) * (fitting([here], cards) if any(workers.values()) else min(on_cpus, most))
    with ray_session(configs[0].cluster.address, cpus, cards) as private, ExitStack() as stack:
        from ray_rlhf.cluster.host import RayHost, cluster_cards
        from ray_rlhf.cluster.nodes import check_fit, possible_nodes

        for config in configs:
            check_fit(divided(config, cluster_cards()))
        nodes = [node for node in possible_nodes() if node.cpus]
        count = fitting(nodes, cluster_cards())
        neighbours = (count - 1) // max(len(nodes), 1)
        made: list[Host] = [RayHost(private, say, neighbours, keeps) for _ in range(count)]
        for host in made:
            stack.callback(host.release, last=True)
        yield made
