"""`plan`: showing each worker's node, GPU and memory, without loading weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.table import Table

from ray_rlhf.cluster.placement import Node, Placement, placements_or_refuse
from ray_rlhf.config.base import not_auto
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


def show_plan(config: Config, gpus: int | None, memory: float | None = None) -> None:
    """With `gpus`, plan for one machine with that many GPUs.

    `memory` is the GiB of each GPU, or of the machine if it has none.
    """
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
        plan, placements = _resolve(make_plan(config, split, tokens_path), gpus, memory)
        estimate = Estimator(plan)
    terminal, table = Terminal(), Table("worker", "node", "GPU", "share", "GiB", box=None)
    terminal.say(*plan.describe(), *split.notes, *notes)
    sizes = estimate(plan.config)
    for one in placements:
        gpu, share = ("CPU", "") if one.gpu is None else (str(one.gpu), f"{one.gpus:g}")
        table.add_row(one.name, one.node.name, gpu, share, f"{sizes[one.role]:.1f}")
    terminal.console.print(table)
    most, where = fullest(sizes, placements)
    terminal.say(f"GiB are estimates. The most is {most:.1f}, on {where}")
    if memory is None and gpus is None and placements[0].node.id is None:
        memory = hardware.memory_gb(on_gpu=placements[0].gpus > 0)
    if memory is not None and most > memory:
        terminal.say(f"That will not fit in {memory:.1f} GiB")
        terminal.say(
            *_savings(plan.config, lambda one: fullest(estimate(one), placements)[0], memory)
        )
    if config.cluster.inline:
        terminal.say("With cluster.inline, one process takes every role")


def _savings(config: Config, peak: Callable[[Config], float], room: float) -> Iterator[str]:
    """Suggest one change after another until the run fits. Those that affect results come last."""
    for change in (
        f"learner.micro_batch_tokens={min(not_auto(config.learner.micro_batch_tokens), 512)}",
        f"rollout.chunk_size={min(not_auto(config.rollout.chunk_size), 16)}",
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
    yield "  which is not enough: it needs more GPUs, rollout.workers=0, or a smaller model"


def _resolve(
    plan: "Plan", gpus: int | None, memory: float | None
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
    plan = fit_to_hardware(plan, replace(found, gpu_gb=memory or found.gpu_gb), count)
    here = Node("this machine", cpus=float("inf"), gpus=count)
    return plan, placements_or_refuse(plan.config, [here], owner="this machine")
