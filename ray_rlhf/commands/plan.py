"""Showing where a run's workers would go and what they would hold, without loading weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.table import Table

from ray_rlhf.cluster.placement import Node, Spot, place_or_refuse
from ray_rlhf.commands.train import check_own_gpus, checked, scratch_file
from ray_rlhf.config.base import chosen
from ray_rlhf.config.layout import divided
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.settings import Config
from ray_rlhf.data.split import split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.reporting.terminal import Terminal

if TYPE_CHECKING:
    from ray_rlhf.training.plan import Plan


def show_plan(config: Config, gpus: int | None, memory: float | None = None) -> None:
    """With `gpus`, for one machine with that many cards, in place of the real ones.

    `memory` is the GiB of each card, or without cards of the machine.
    """
    if gpus is None:
        check_own_gpus(config)
    config, notes = checked(config, bool(config.data.eval or config.data.eval_fraction))
    split = split_rows(config)

    from ray_rlhf import hardware
    from ray_rlhf.cluster.sizing import fullest
    from ray_rlhf.reporting.chatter import Chatter
    from ray_rlhf.training.memory import Estimator
    from ray_rlhf.training.plan import make_plan

    with Chatter().capturing(), scratch_file() as spool:
        plan, spots = _placed(make_plan(config, split, spool), gpus, memory)
        estimate = Estimator(plan)
    terminal, table = Terminal(), Table("worker", "node", "card", "share", "GiB", box=None)
    terminal.say(*plan.describe(), *split.notes, *notes)
    sizes = estimate(plan.config)
    for spot in spots:
        card, share = ("CPU", "") if spot.card is None else (str(spot.card), f"{spot.gpus:g}")
        table.add_row(spot.worker, spot.node.name, card, share, f"{sizes[spot.role]:.1f}")
    terminal.console.print(table)
    most, where = fullest(sizes, spots)
    terminal.say(f"GiB are estimates. The most is {most:.1f}, on {where}")
    if memory is None and gpus is None and spots[0].node.id is None:
        memory = hardware.memory_gb(on_card=spots[0].gpus > 0)
    if memory is not None and most > memory:
        terminal.say(f"That will not fit in {memory:.1f} GiB")
        terminal.say(*_savings(plan.config, lambda one: fullest(estimate(one), spots)[0], memory))
    if config.cluster.inline:
        terminal.say("With cluster.inline, one process takes every role")


def _savings(config: Config, peak: Callable[[Config], float], room: float) -> Iterator[str]:
    """Changes on top of each other, those that leave the result alone first, until it fits."""
    for change in (
        f"learner.micro_batch_tokens={min(chosen(config.learner.micro_batch_tokens), 512)}",
        f"rollout.chunk_size={min(chosen(config.rollout.chunk_size), 16)}",
        "learner.activations=recompute",
        "learner.offload=optimizer",
        "model.quantization=nf4",
        "model.double_quantization=true",
    ):
        with suppress(InputError):  # other settings rule it out
            if (after := peak(changed := load_config(config, [change]))) < 0.99 * peak(config):
                config = changed
                yield f"  add {change}, and the most is {after:.1f}"
        if peak(config) <= room:
            return
    yield "  which is not enough: it needs more cards, rollout.workers=0, or a smaller model"


def _placed(plan: "Plan", gpus: int | None, memory: float | None) -> tuple["Plan", list[Spot]]:
    from ray_rlhf import hardware
    from ray_rlhf.cluster.session import cluster_given, ray_session
    from ray_rlhf.cluster.sizing import sized

    config, supposed = plan.config, hardware.Hardware(True, True, threads=1, gpu_gb=memory)
    if gpus is None and not config.cluster.inline and cluster_given(config.cluster.address):
        with ray_session(config.cluster.address, cpus=0, gpus=0):
            from ray_rlhf.cluster import host, nodes

            cards = host.cluster_cards()
            spots = nodes.check_fit(divided(config, cards))
            # A look at a card would wait until it is free.
            return sized(plan, supposed if spots[0].gpus else hardware.probe(False), cards), spots
    cards = hardware.cards() if gpus is None else gpus
    found = supposed if gpus else hardware.probe(cards > 0)
    plan = sized(plan, replace(found, gpu_gb=memory or found.gpu_gb), cards)
    here = Node("this machine", cpus=float("inf"), gpus=cards)
    return plan, place_or_refuse(plan.config, [here], owner="this machine")
