"""Where a run's roles live: on Ray, or inline. No other package imports Ray."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    from ray_rlhf.config.settings import Config
    from ray_rlhf.records import News, Snapshot
    from ray_rlhf.training.plan import Plan


class Host(Protocol):
    def resolve(self, plan: Plan) -> Plan:
        """The plan with every `auto` chosen for this hardware, if it fits here."""

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, stopping: Callable[[], bool]
    ) -> Generator[News, None, None]:
        """What the loop yields; `Lost` if it has to start again. Closing this ends the run."""


@contextmanager
def hosting(config: Config, say: Callable[[str], None]) -> Iterator[Host]:
    if config.cluster.inline:
        from ray_rlhf.cluster.inline import InlineHost

        yield InlineHost()
        return
    from ray_rlhf import hardware
    from ray_rlhf.cluster.session import ray_session
    from ray_rlhf.config.layout import divided

    cards = hardware.cards()
    cpus = sum(int(role.workers) for role in divided(config, cards).roles.values())
    with ray_session(config.cluster.address, cpus, cards) as private:
        from ray_rlhf.cluster.host import RayHost

        yield RayHost(private, say)
