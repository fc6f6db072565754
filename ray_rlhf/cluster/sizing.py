"""Fitting a run to its GPUs' memory: what `auto` becomes, and what to lower if that runs out."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Any

from ray_rlhf.cluster.placement import Node, Spot, place
from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError
from ray_rlhf.hardware import Hardware
from ray_rlhf.training.memory import Estimator, longest_row
from ray_rlhf.training.plan import Plan

_USABLE = 0.9  # of a GPU; the rest is for fragmentation, and for errors of the estimate
_FEWEST_TOKENS = 512
# Each value with a guess at the share of a step's time that it adds. They only rank the choices.
_COSTS: dict[str, dict[Any, float]] = {
    "rollout.chunk_size": {256: 0, 128: 0.15, 64: 0.5, 32: 1.2, 16: 2.6, 8: 5.4},
    "learner.micro_batch_tokens": {8192: 0, 4096: 0.01, 2048: 0.03, 1024: 0.08, 512: 0.2},
    "learner.activations": {"keep": 0, "recompute": 0.25},
}


def sized(plan: Plan, hardware: Hardware, gpus: int) -> Plan:
    """The plan with every `auto` chosen. On GPUs, it is the fastest that is estimated to fit."""
    resolved = plan.resolved(hardware, gpus)
    config = resolved.config
    if not (hardware.gpu_gb and config.learner.gpus):
        return resolved
    spots = place(config, [Node("", math.inf, gpus)])
    if spots is None or config.cluster.inline:
        spots = [Spot(role, 0, 1.0, Node("", math.inf, 1), 0) for role in config.roles]
    names, estimate = [name for name in _COSTS if name in resolved.choices], Estimator(resolved)
    values = product(*(_COSTS[name] for name in names))
    options = [dict(zip(names, one, strict=True)) for one in values]
    options.sort(key=lambda option: sum(_COSTS[name][value] for name, value in option.items()))
    needs = [fullest(estimate(_changed(config, option)), spots)[0] for option in options]
    room, notes = max(_USABLE * hardware.gpu_gb, 1.02 * min(needs)), plan.notes
    option, needed = next(pair for pair in zip(options, needs, strict=True) if pair[1] <= room)
    if needed > hardware.gpu_gb:
        warning = f"The run needs about {needed:.1f} GiB of a GPU that has {hardware.gpu_gb:.1f}"
        notes = [*notes, f"{warning}; ray-rlhf plan lists the settings that would make it fit"]
    config, choices = _changed(config, option), resolved.choices | option
    return replace(resolved, config=config, choices=choices, notes=notes)


def smaller(plan: Plan) -> tuple[Plan, str]:
    """For a learner that ran out of memory: a plan that needs less, and what it changes."""
    learner, longest = plan.config.learner, longest_row(plan)
    tokens = chosen(learner.micro_batch_tokens)
    change: tuple[str, Any]
    if tokens > max(longest, _FEWEST_TOKENS):
        change = "learner.micro_batch_tokens", max(tokens // 2, _FEWEST_TOKENS)
    elif learner.activations == "keep":
        change = "learner.activations", "recompute"
    else:
        raise RunError(
            f"the learner ran out of GPU memory with learner.micro_batch_tokens={tokens} and "
            f"learner.activations={learner.activations}; the longest row has {longest} tokens. Set "
            "model.quantization=nf4, rollout.workers=0 or learner.offload=optimizer, or lower "
            "model.num_layers_unfrozen, rollout.chunk_size or rollout.max_new_tokens"
        )
    return replace(plan, config=_changed(plan.config, dict([change]))), "{}={}".format(*change)


def fullest(sizes: dict[str, float], spots: list[Spot]) -> tuple[float, str]:
    """The GiB on the fullest GPU, and its name; without GPUs, on the fullest node."""
    loads: defaultdict[str, float] = defaultdict(float)
    for spot in [spot for spot in spots if spot.gpus] or spots:
        load = f"card {spot.card} of {spot.node.name}" if spot.gpus else spot.node.name
        loads[load] += sizes[spot.role]
    return max((load, where) for where, load in loads.items())


def _changed(config: Config, values: dict[str, Any]) -> Config:
    for dotted, value in values.items():
        section, key = dotted.split(".")
        changed = getattr(config, section).model_copy(update={key: value})
        config = config.model_copy(update={section: changed})
    return config
