"""`plan`: showing each worker's node, GPU and memory, without loading weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rich.table import Table

from ray_rlhf.cluster.placement import Node, Placement, placements_or_refuse
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.settings import Config
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.split import split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.runs.checks import check_config, check_own_gpus
from ray_rlhf.training.allocation import allocated

if TYPE_CHECKING:
    from ray_rlhf.training.plan import Plan


# Changes that may save memory, in the order to try them. Those that affect results come last.
_SAVINGS = (
    ("learner.micro_batch_tokens=512",),
    ("rollout.chunk_size=16",),
    ("learner.activations=recompute",),
    ("learner.offload=optimizer",),
    ("rollout.workers=0",),
    ("model.quantization=nf4",),
    ("learner.zero_stage=2", "model.quantization=nf4"),  # ZeRO-3 cannot shard a 4-bit base
    ("model.double_quantization=true",),
    ("rollout.workers=0",),  # again, since ZeRO-3 rules it out too
)


def show_plan(
    config: Config,
    gpus: int | None,
    memory: float | None = None,
    nodes: int | None = None,
    as_json: bool = False,
) -> None:
    """With `gpus`, plan for `nodes` machines, by default one, with that many GPUs each.

    `memory` is the GiB of each GPU, or of a machine that has none.
    """
    if nodes and gpus is None:
        raise InputError("--nodes needs --gpus, the number of GPUs on each node")
    if gpus is None:
        check_own_gpus(config)
    config, notes = check_config(config, bool(config.data.eval or config.data.eval_fraction))
    split = split_rows(config)

    from ray_rlhf import hardware
    from ray_rlhf.cluster.sizing import fullest
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.training.memory import Estimator
    from ray_rlhf.training.plan import make_plan

    with LibraryLogs().capturing(), temporary_file() as tokens_path:
        plan, placements = _resolve(make_plan(config, split, tokens_path), gpus, memory, nodes or 1)
        estimate = Estimator(plan)
    sizes = estimate(plan.config)
    most, where = fullest(sizes, placements)
    if memory is None and gpus is None and placements[0].node.id is None:
        memory = hardware.memory_gb(on_gpu=placements[0].gpus > 0)

    def peak(changed: Config) -> float:
        left = [one for one in placements if one.role != "rollout" or changed.rollout.workers]
        return fullest(estimate(changed), left)[0]

    savings = list(_savings(plan.config, peak, memory)) if memory is not None else []
    enough = memory is not None and min([most, *(after for _, after in savings)]) <= memory
    if as_json:
        found = {
            "fits": None if memory is None else most <= memory,
            "workers": [_described(one, sizes[one.role]) for one in placements],
            "auto": plan.choices,
            "advice": [change for changes, _ in savings if enough for change in changes],
        }
        print(json.dumps(found))
        return
    terminal, table = Terminal(), Table("worker", "node", "GPU", "share", "GiB", box=None)
    terminal.say(*plan.describe(), *split.notes, *notes)
    for one in placements:
        gpu, share = ("CPU", "") if one.gpu is None else (str(one.gpu), f"{one.gpus:g}")
        table.add_row(one.name, one.node.name, gpu, share, f"{sizes[one.role]:.1f}")
    terminal.console.print(table)
    terminal.say(f"GiB are estimates. The most is {most:.1f}, on {where}")
    if memory is not None and most > memory:
        terminal.say(f"That will not fit in {memory:.1f} GiB")
        terminal.say(*(f"  add {' '.join(one)}, and the most is {gib:.1f}" for one, gib in savings))
        if not enough:
            terminal.say("  which is not enough: it needs larger GPUs, or a smaller model")
    if config.cluster.inline:
        terminal.say("With cluster.inline, one process takes every role")


def _described(placement: Placement, gib: float) -> dict[str, Any]:
    where = {"node": placement.node.name, "gpu": placement.gpu, "gpu_share": placement.gpus}
    return {"role": placement.role, "name": placement.name, **where, "memory_gb": round(gib, 2)}


def _savings(
    config: Config, peak: Callable[[Config], float], room: float
) -> Iterator[tuple[tuple[str, ...], float]]:
    """One change after another until the run fits, each with the GiB that are then needed."""
    for changes in _SAVINGS:
        if (before := peak(config)) <= room:
            return
        with suppress(InputError):  # other settings rule it out
            if (after := peak(changed := load_config(config, changes))) < 0.99 * before:
                config = changed
                yield changes, after


def _resolve(
    plan: "Plan", gpus: int | None, memory: float | None, machines: int
) -> tuple["Plan", list[Placement]]:
    from ray_rlhf import hardware
    from ray_rlhf.cluster.session import cluster_given, ray_session
    from ray_rlhf.cluster.sizing import fit_to_hardware

    config, assumed = plan.config, hardware.Hardware(True, True, threads=1, gpu_gb=memory)
    if gpus is None and not config.cluster.inline and cluster_given(config.cluster.address):
        with ray_session(config.cluster.address, cpus=0, gpus=0):
            from ray_rlhf.cluster import nodes

            count = nodes.cluster_gpus()
            placements = nodes.check_fit(allocated(config, count))
            # Probing a cluster's GPU would wait until it is free.
            return fit_to_hardware(
                plan, assumed if placements[0].gpus else hardware.probe(False), count
            ), placements
    count = hardware.gpu_count() if gpus is None else gpus
    found = assumed if gpus else hardware.probe(count > 0)
    plan = fit_to_hardware(plan, replace(found, gpu_gb=memory or found.gpu_gb), count * machines)
    names = [f"node {number}" for number in range(machines)] if machines > 1 else ["this machine"]
    empty = [Node(name, cpus=float("inf"), gpus=count) for name in names]
    owner = "the cluster" if machines > 1 else "this machine"
    return plan, placements_or_refuse(plan.config, empty, owner)
