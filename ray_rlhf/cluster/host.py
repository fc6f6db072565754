"""Hosting a run on Ray."""

import os
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

import ray

from ray_rlhf import hardware
from ray_rlhf.cluster import nodes
from ray_rlhf.cluster.crew import Crew
from ray_rlhf.cluster.placement import Spot, needs
from ray_rlhf.config.layout import divided
from ray_rlhf.errors import InputError, Lost, first_line
from ray_rlhf.records import News, Snapshot
from ray_rlhf.training.plan import Plan


class RayHost:
    def __init__(self, private: bool, say: Callable[[str], None]) -> None:
        self.private, self.say = private, say

    def resolve(self, plan: Plan) -> Plan:
        try:
            ray.cloudpickle.dumps(plan.config)
        except Exception as error:
            raise InputError(
                f"a reward cannot be sent to Ray's workers ({first_line(error)}); name it as "
                "file.py:name, or set cluster.inline=true"
            ) from None
        self.asked, self.cards = plan.config, cluster_cards()
        cards = self.cards
        laid_out = divided(plan.config, cards)
        nodes.check_fit(laid_out)
        learner = nodes.wait_for_room(laid_out, self.say)[0]
        self.hardware = hardware.probe(learner.gpus > 0) if self.private else _probe_at(learner)
        return plan.resolved(self.hardware, cards)

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, stopping: Callable[[], bool]
    ) -> Generator[News, None, None]:
        plan = self._on_what_is_left(plan)
        spots = nodes.wait_for_room(plan.config, self.say)
        crew = Crew(plan, spots, folder / "logs", self.hardware.threads)
        carries_on = not self.private  # a private Ray ends with the run, and takes all with it
        with crew.ending:
            try:
                for item in crew.news(start, stopping):
                    if isinstance(item, str):
                        self.say(item)
                    else:
                        yield item
            except Lost:
                carries_on = not stopping()
                raise
            finally:
                if carries_on:
                    crew.wind_up()

    def _on_what_is_left(self, plan: Plan) -> Plan:
        """After a node's loss, each `auto` of the workers is chosen again, if cards are left."""
        if (cards := cluster_cards()) in (0, self.cards):
            return plan
        layout = divided(self.asked, cards).roles
        roles = {
            name: role.model_copy(
                update={"workers": layout[name].workers, "gpus": layout[name].gpus}
            )
            for name, role in plan.config.roles.items()
        }
        config = plan.config.model_copy(update=roles)
        self.say(f"With {cards} cards, the run now takes {needs(config)}")
        return replace(plan, config=config)


def cluster_cards() -> int:
    return int(sum(node.gpus for node in nodes.possible_nodes()))


def _probe_at(learner: Spot) -> hardware.Hardware:
    """The hardware of a rank's place."""
    if learner.node.drives and not learner.gpus:
        return _probe(cards_allowed=False)
    where = {"num_gpus": learner.gpus, "label_selector": nodes.pinned(learner.node.id)}
    return ray.get(ray.remote(_probe).options(num_cpus=0, **where).remote(learner.gpus > 0))


def _probe(cards_allowed: bool) -> hardware.Hardware:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return replace(hardware.probe(cards_allowed), threads=cores or 1)
