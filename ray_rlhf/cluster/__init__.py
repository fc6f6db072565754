"""Where a run's roles live: on Ray, or inline. No other package imports Ray."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ray_rlhf.config.settings import Config
    from ray_rlhf.records import StepResult
    from ray_rlhf.reporting.folder import RunFolder
    from ray_rlhf.training.plan import Plan


class Host(Protocol):
    def resolve(self, plan: Plan) -> Plan:
        """The plan with every `auto` chosen for this hardware, if it fits here."""

    def run(self, plan: Plan, folder: RunFolder) -> Generator[StepResult, None, None]:
        """Each step's result. Closing the generator ends the run."""


@contextmanager
def hosting(config: Config) -> Iterator[Host]:
    if config.cluster.inline:
        from ray_rlhf.cluster.inline import InlineHost

        yield InlineHost()
        return
    from ray_rlhf.cluster.session import ray_session

    cpus = sum(role.workers for role in config.roles.values())
    with ray_session(config.cluster.address, cpus) as private:
        from ray_rlhf.cluster.host import RayHost

        yield RayHost(private)
