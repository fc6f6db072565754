"""Hosting a run on Ray."""

import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import ray

from ray_rlhf import hardware
from ray_rlhf.cluster import nodes
from ray_rlhf.cluster.crew import Crew
from ray_rlhf.cluster.placement import Spot, needs, wanted
from ray_rlhf.cluster.sizing import sized
from ray_rlhf.config.layout import divided
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError, Lost, first_line
from ray_rlhf.gpus import check_gpus
from ray_rlhf.records import News, Order, Snapshot
from ray_rlhf.training.plan import Plan

_placing = threading.Lock()  # two hosts that looked for room at once would choose the same


class RayHost:
    def __init__(
        self, private: bool, say: Callable[[str], None], neighbours: int = 0, keeps: bool = False
    ) -> None:
        """It shares a node's cores with its `neighbours`, which are other hosts."""
        self.private, self.say, self.neighbours, self.keeps = private, say, neighbours, keeps
        self.crew: Crew | None = None
        self.layout: list[tuple[str, int, float]] = []

    def resolve(self, plan: Plan, ask: Callable[[], Order]) -> Plan:
        try:
            ray.cloudpickle.dumps(plan.config)
        except Exception as error:
            raise InputError(
                f"a reward cannot be sent to Ray's workers ({first_line(error)}); name it as "
                "file.py:name, or set cluster.inline=true"
            ) from None
        self.asked, self.cards = plan.config, cluster_cards()
        laid_out = divided(plan.config, self.cards)
        if not (self.crew and self.crew.idle and wanted(laid_out) == self.layout):
            nodes.check_fit(laid_out)
            self.release()
            with ExitStack() as turn:
                learner = self._room(laid_out, ask, turn)[0]
                here = self.private
                self.hardware = hardware.probe(learner.gpus > 0) if here else self._probe(learner)
        return sized(plan, self.hardware, self.cards)

    def run(
        self, plan: Plan, start: Snapshot | None, folder: Path, ask: Callable[[], Order]
    ) -> Generator[News, None, None]:
        if not self.crew:
            plan, cores = self._on_what_is_left(plan), self.hardware.threads
            with ExitStack() as turn:
                spots, self.layout = self._room(plan.config, ask, turn), wanted(plan.config)
                self.crew = Crew(spots, cores // (1 + self.neighbours), self.keeps, turn.pop_all())
        try:
            for item in self.crew.news(plan, start, folder / "logs", ask):
                if isinstance(item, str):
                    self.say(item)
                else:
                    yield item
        except Exception as error:
            self.release(last=not self.keeps and not isinstance(error, Lost))
            raise

    def release(self, last: bool = False) -> None:
        if crew := self.crew:
            self.crew = None
            with crew.ending:
                if not (last and self.private):  # which ends next, and takes all with it
                    crew.wind_up()

    def _room(self, config: Config, ask: Callable[[], Order], turn: ExitStack) -> list[Spot]:
        def pause() -> None:
            if ask() == "pause":
                raise KeyboardInterrupt
            time.sleep(0.2)

        while not _placing.acquire(blocking=False):
            pause()
        turn.callback(_placing.release)
        return nodes.wait_for_room(config, self.say, pause)

    def _probe(self, learner: Spot) -> hardware.Hardware:
        """The hardware of a rank's place."""
        if learner.node.drives and not learner.gpus:
            return _probe_here(cards_allowed=False)[0]
        where = {"num_gpus": learner.gpus, "label_selector": nodes.pinned(learner.node.id)}
        task = ray.remote(_probe_here).options(num_cpus=0, **where)
        try:
            found, notes = ray.get(task.remote(learner.gpus > 0))
        except InputError as error:
            raise InputError(f"on {learner.node.name}, {getattr(error, 'cause', error)}") from None
        for note in notes:
            self.say(f"On {learner.node.name}: {note}")
        return found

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


def _probe_here(cards_allowed: bool) -> tuple[hardware.Hardware, list[str]]:
    notes = check_gpus() if cards_allowed else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return replace(hardware.probe(cards_allowed), threads=cores or 1), notes
