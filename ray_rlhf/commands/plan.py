"""Showing where a run's workers would go and what they would hold, without loading weights."""

from collections import defaultdict
from typing import TYPE_CHECKING

from rich.table import Table

from ray_rlhf.cluster.placement import Node, Spot, place_or_refuse
from ray_rlhf.commands.train import checked, scratch_file
from ray_rlhf.config.layout import divided
from ray_rlhf.config.settings import Config
from ray_rlhf.data.split import split_rows
from ray_rlhf.reporting.terminal import Terminal

if TYPE_CHECKING:
    from ray_rlhf.training.plan import Plan


def show_plan(config: Config, gpus: int | None) -> None:
    """With `gpus`, for one machine with that many cards, in place of the real ones."""
    config, notes = checked(config, bool(config.data.eval or config.data.eval_fraction))
    split = split_rows(config)

    from ray_rlhf.reporting.chatter import Chatter
    from ray_rlhf.training.memory import estimate
    from ray_rlhf.training.plan import make_plan

    with Chatter().capturing(), scratch_file() as spool:
        plan, spots = _placed(make_plan(config, split, spool), gpus)
        memory = estimate(plan)
    terminal, table = Terminal(), Table("worker", "node", "card", "share", "GiB", box=None)
    terminal.say(*plan.describe(), *split.notes, *notes)
    loads: defaultdict[str, float] = defaultdict(float)
    for spot in spots:
        card, share = ("CPU", "") if spot.card is None else (str(spot.card), f"{spot.gpus:g}")
        table.add_row(spot.worker, spot.node.name, card, share, f"{memory[spot.role]:.1f}")
        loads[f"card {card} of {spot.node.name}" if share else spot.node.name] += memory[spot.role]
    terminal.console.print(table)
    fullest = max(loads, key=loads.__getitem__)
    terminal.say(
        f"GiB are estimates, of tensors only. The most is {loads[fullest]:.1f}, on {fullest}"
    )
    if config.cluster.inline:
        terminal.say("With cluster.inline, one process takes every role")


def _placed(plan: "Plan", gpus: int | None) -> tuple["Plan", list[Spot]]:
    from ray_rlhf import hardware
    from ray_rlhf.cluster.session import cluster_given, ray_session

    config, supposed = plan.config, hardware.Hardware(cuda=True, native_bfloat16=True, threads=1)
    if gpus is None and not config.cluster.inline and cluster_given(config.cluster.address):
        with ray_session(config.cluster.address, cpus=0, gpus=0):
            from ray_rlhf.cluster import host, nodes

            cards = host.cluster_cards()
            spots = nodes.check_fit(divided(config, cards))
            # A look at a card would wait until it is free.
            return plan.resolved(supposed if spots[0].gpus else hardware.probe(False), cards), spots
    cards = hardware.cards() if gpus is None else gpus
    plan = plan.resolved(supposed if gpus else hardware.probe(cards > 0), cards)
    here = Node("this machine", cpus=float("inf"), gpus=cards)
    return plan, place_or_refuse(plan.config, [here], owner="this machine")
