"""`plan`: showing each worker's node, GPU and memory, without loading weights."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from ray_rlhf.config.base import with_values
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import check_vllm_settings, uses_vllm
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.gpu_types import gpu_type
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.disk_dataset import DiskDataset, temporary_file
from ray_rlhf.data.row_counts import RowCounts
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.driver.checks import check_config, check_own_gpus
from ray_rlhf.planning.allocation import allocated
from ray_rlhf.planning.memory_advice import Advice, Changes, advise
from ray_rlhf.planning.placement import Node, Placement, gpus_to_use, placements_or_refuse
from ray_rlhf.reporting.terminal import Terminal

if TYPE_CHECKING:
    from ray_rlhf.core.hardware import Hardware
    from ray_rlhf.planning.memory import Estimator
    from ray_rlhf.planning.plan import Plan


@dataclass(frozen=True)
class _Machines:
    nodes: list[Node]
    hardware: "Hardware"  # of a learner rank
    owner: str

    def arrange(self, plan: "Plan", estimate: "Estimator") -> tuple["Plan", list[Placement]]:
        """The plan with every `auto` chosen, and where its workers go."""
        from ray_rlhf.planning.sizing import fit_to_hardware

        plan = fit_to_hardware(plan, self.hardware, gpus_to_use(plan.config, self.nodes), estimate)
        return plan, placements_or_refuse(plan.config, self.nodes, self.owner)

    def peak(self, plan: "Plan") -> float:
        """The GiB on the fullest GPU."""
        from ray_rlhf.planning.memory import Estimator
        from ray_rlhf.planning.sizing import fullest

        estimate = Estimator(plan)
        plan, placements = self.arrange(plan, estimate)
        return fullest(estimate(plan.config), placements)[0]


def show_plan(
    config: Config,
    gpus: int | None,
    memory: float | None = None,
    nodes: int | None = None,
    as_json: bool = False,
    gpu_name: str | None = None,
) -> None:
    """With `gpus`, plan for `nodes` machines, by default one, with that many GPUs each.

    `memory` is the GiB of each GPU, or of a machine that has none. `gpu_name` gives a GPU's memory
    and dtypes, and means one GPU unless there are `gpus`.
    """
    if nodes and gpus is None:
        raise InputError("--nodes needs --gpus, the number of GPUs on each node")
    if kind := None if gpu_name is None else gpu_type(gpu_name):
        if gpus == 0:
            raise InputError("--gpu-type needs at least one GPU, and --gpus is 0")
        gpus, memory = gpus or 1, memory or kind.gib
    if gpus is None:
        check_own_gpus(config)
    config, notes = check_config(config, config.data.holds_out)
    has_rows = config.data.train or (config.online and config.has_environment)
    split = split_rows(config) if has_rows else None

    import_libraries()
    from ray_rlhf.core import hardware
    from ray_rlhf.models.loading.base import without_tokenizers
    from ray_rlhf.planning import lengths
    from ray_rlhf.planning.memory import IN_TURNS, Estimator
    from ray_rlhf.planning.sizing import fullest
    from ray_rlhf.reporting.library_logs import LibraryLogs

    with LibraryLogs().capturing(), temporary_file() as tokens_path, without_tokenizers():
        read = _read_plan(config, split, tokens_path)
        _check_served(read.config)
        rows = lengths.in_rows(config, read.data, read.limits) if read.data.train else None
        assumed = lengths.from_limits(config, rows, read.limits, read.context)
        given = read if assumed == rows else replace(read, assumed=assumed)
        machines = _machines(config, gpus, memory, nodes or 1, not kind or kind.bfloat16)
        estimate = Estimator(given)
        plan, placements = machines.arrange(given, estimate)
        sizes = estimate(plan.config)
        most, where = fullest(sizes, placements)
        with_rows = machines.peak(read) if rows and given.assumed else None
        if memory is None and gpus is None and placements[0].node.id is None:
            memory = hardware.memory_gb(on_gpu=placements[0].gpus > 0)
        advice = _advice(given, estimate, machines, memory) if memory and most > memory else None
    enough = advice and memory and advice.gib <= memory
    if not rows:  # which decide how long the run is
        plan.choices.pop("train.steps", None)
    if as_json:
        found = {
            "fits": None if memory is None else not advice,
            "workers": [_described(placement, sizes[placement.role]) for placement in placements],
            "peak_gb": round(most, 2),
            "lengths": assumed._asdict(),
            "auto": plan.choices,
            "advice": advice.changes if advice and enough else [],
        }
        print(json.dumps(found))
        return
    terminal, table = Terminal(), Table("worker", "node", "GPU", "share", "GiB", box=None)
    terminal.say(*plan.describe(steps=bool(rows)), *(split.notes if split else ()), *notes)
    if kind:
        dtypes = "with bfloat16" if kind.bfloat16 else "with float16 and no bfloat16"
        terminal.say(f"Each GPU is taken as {kind.name}: {memory:.1f} GiB, {dtypes}")
    for place in placements:
        gpu, share = ("CPU", "") if place.gpu is None else (str(place.gpu), f"{place.gpus:g}")
        table.add_row(place.name, place.node.name, gpu, share, f"{sizes[place.role]:.1f}")
    terminal.console.print(table)
    if IN_TURNS in sizes:
        terminal.say("vLLM sleeps while the learner trains, so their peaks do not simply add up")
    terminal.say(f"GiB are estimates. The most is {most:.1f}, on {where}")
    terminal.say(lengths.describe(config, assumed, rows))
    if plan.limits != plan.limits.expected:
        terminal.say(f"A sampled response may have up to {plan.limits.response} tokens")
    if rows and with_rows:
        terminal.say(
            f"The rows are shorter: prompts of up to {rows.prompt} tokens"
            + ("" if config.online else f", and responses of up to {rows.response}")
            + f". A run on these sizes `auto` for them, and the most is {with_rows:.1f}"
        )
    if advice:
        weights = f"the base's weights take {estimate.weights_gib(plan.config):.1f} GiB in all"
        terminal.say(f"That will not fit in {memory:.1f} GiB; {weights}")
        if advice.changes:
            terminal.say(f"  add {' '.join(advice.changes)}, and the most is {advice.gib:.1f}")
        if not enough:
            terminal.say("  which is not enough: it needs more or larger GPUs, or a smaller model")
    if config.cluster.inline:
        terminal.say("With cluster.inline, one process takes every role")


def _read_plan(config: Config, split: Split | None, tokens_path: Path) -> "Plan":
    """It has no rows if there are none, or if the model has no tokenizer to count them with."""
    from ray_rlhf.data.tokenized import HeldOut, TokenizedData
    from ray_rlhf.models.loading.base import lacks_tokenizer
    from ray_rlhf.planning.plan import make_plan

    why = "data.train is not set"
    if lacks_tokenizer(config.model):
        why = f"{config.model.name} has no tokenizer files"
        config = with_values(config, {"model.headers": None, "model.special_tokens": None})
    elif split:
        return make_plan(config, split, tokens_path)
    empty = DiskDataset(tokens_path, (), lambda _, entry: entry)
    data = TokenizedData(empty, HeldOut([], []), [], RowCounts())
    plan = make_plan(config, Split(lambda: iter(()), [], False, set(), None, []), tokens_path, data)
    return replace(plan, notes=[*plan.notes, f"No rows were counted, as {why}"])


def _described(placement: Placement, gib: float) -> dict[str, Any]:
    where = {"node": placement.node.name, "gpu": placement.gpu, "gpu_share": placement.gpus}
    return {"role": placement.role, "name": placement.name, **where, "memory_gb": round(gib, 2)}


@waiting("Looking for settings that fit")
def _advice(plan: "Plan", estimate: "Estimator", machines: _Machines, room: float) -> Advice:
    from ray_rlhf.planning.sizing import fullest

    served: set[int] = set()  # the values of `tensor_parallel` that were checked, which is slow

    @cache
    def peak(changes: Changes) -> float | None:
        """As `plan` would find it, if it were given the changes too."""
        try:
            config = load_config(plan.config, changes)
            check_vllm_settings(config)
            changed, placements = machines.arrange(replace(plan, config=config), estimate)
            if (shards := config.rollout.vllm.tensor_parallel) not in served and uses_vllm(config):
                _check_served(config)
                served.add(shards)
        except InputError:
            return None
        return fullest(estimate(changed.config), placements)[0]

    gpus = [node.gpus for node in machines.nodes]
    may_quantize = estimate.may_quantize(plan.config)
    return advise(plan.config, peak, room, int(sum(gpus)), int(max(gpus)), may_quantize)


def _check_served(config: Config) -> None:
    """Refuse a model that vLLM cannot serve. It need not be installed here."""
    if uses_vllm(config):
        from ray_rlhf.planning.vllm import served_adapter

        served_adapter(config)


def _machines(
    config: Config, gpus: int | None, memory: float | None, count: int, bfloat16: bool
) -> _Machines:
    from ray_rlhf.cluster.session import cluster_given, ray_session
    from ray_rlhf.core import hardware

    assumed = hardware.Hardware(True, bfloat16, threads=1, gpu_gb=memory)
    if gpus is None and not config.cluster.inline and cluster_given(config.cluster.address):
        with ray_session(config.cluster.address, cpus=0, gpus=0):
            from ray_rlhf.cluster import nodes

            # Probing a cluster's GPU would wait until it is free.
            possible = nodes.possible_nodes()
            on_gpus = allocated(config, gpus_to_use(config, possible)).learner.gpus
            return _Machines(possible, assumed if on_gpus else hardware.probe(False), "Ray")
    each = hardware.gpu_count() if gpus is None else gpus
    found = assumed if gpus else hardware.probe(each > 0)
    if config.cluster.inline and gpus is None:  # one process has one GPU
        each = min(each, 1)
    names = [f"node {number}" for number in range(count)] if count > 1 else ["this machine"]
    return _Machines(
        [Node(name, cpus=float("inf"), gpus=each) for name in names],
        replace(found, gpu_gb=memory or found.gpu_gb),
        "the cluster" if count > 1 else "this machine",
    )
