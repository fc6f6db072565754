"""Fitting a run to its GPUs' memory: what `auto` becomes, and what to lower after running out."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

from ray_rlhf.config.base import not_auto, with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.planning.memory import IN_TURNS, Estimator, longest_row
from ray_rlhf.planning.placement import Node, Placement, find_placements
from ray_rlhf.planning.plan import Plan
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS

_USABLE = 0.9  # of a GPU; the rest is for fragmentation, and for errors of the estimate
_USABLE_OF_HOST = 0.6  # the driver, Ray and other programs need some too
_FEWEST_TOKENS = 512
_CACHE = "rollout.kv_cache_tokens"
# Guesses at the share that a choice adds to a step's time. They only rank the choices.
_COST_OF_ONE_ROW = 45.0  # of decoding one row at a time; n at a time cost an nth of it
_ROW_LENGTHS = (1, 1 / 4, 1 / 16)  # equally likely shares of the worst case
_COSTS: dict[str, dict[Any, float]] = {
    "rollout.chunk_size": dict.fromkeys((256, 128, 64, 32, 16, 8), 0),  # see `_cost`
    "learner.micro_batch_tokens": {8192: 0, 4096: 0.01, 2048: 0.03, 1024: 0.08, 512: 0.2},
    "learner.activations": {"keep": 0, "recompute": 0.25},
}


def fit_to_hardware(
    plan: Plan, hardware: Hardware, gpus: int, estimate: Estimator | None = None
) -> Plan:
    """Choose every `auto`. On GPUs, take the fastest combination that is estimated to fit."""
    resolved = plan.resolved(hardware, gpus)
    config = resolved.config
    if not (hardware.gpu_gb and config.learner.gpus):
        return resolved
    placements = _placements(config, gpus)
    names = [name for name in _COSTS if name in resolved.choices]
    estimate = estimate or Estimator(resolved)
    values = product(*(_COSTS[name] for name in names))
    options = [dict(zip(names, own, strict=True)) for own in values]
    usable, notes = _USABLE * hardware.gpu_gb, plan.notes
    if config.rollout.kv_cache_tokens == "auto" and estimate.has_paged_cache(config):
        for option in options:
            option[_CACHE] = _cache_tokens(
                with_values(config, option), estimate, placements, usable
            )
    if plan.data.train or plan.assumed:  # of equally fast ones, that with the fewest idle states
        options.sort(key=lambda option: estimate.state_slots(with_values(config, option)))
    options.sort(key=lambda option: _cost(with_values(config, option), option, estimate))
    needs = [fullest(estimate(with_values(config, own)), placements)[0] for own in options]
    room = usable if min(needs) <= usable else 1.02 * min(needs)
    option, needed = next(pair for pair in zip(options, needs, strict=True) if pair[1] <= room)
    if needed > hardware.gpu_gb:
        warning = f"The run needs about {needed:.1f} GiB of a GPU that has {hardware.gpu_gb:.1f}"
        notes = [*notes, f"{warning}; ray-rlhf plan lists the settings that would make it fit"]
    if _CACHE in option and plan.limits.open_ended:  # it may grow into what long rows leave free
        full = estimate.at_full_length()
        spare = _cache_tokens(with_values(config, option), full, placements, usable)
        option[_CACHE] = max(option[_CACHE], spare)
    config, choices = with_values(config, option), resolved.choices | option
    return replace(resolved, config=config, choices=choices, notes=notes)


def fits_in_memory(config: Config, estimate: Estimator, hardware: Hardware, gpus: int) -> bool:
    """In its GPUs', or without them in one machine's. `config` is resolved."""
    if hardware.gpu_gb and config.learner.gpus:
        return fullest(estimate(config), _placements(config, gpus))[0] <= _USABLE * hardware.gpu_gb
    sizes = estimate(config)
    needed = sum(sizes[name] * not_auto(role.workers) for name, role in config.roles.items())
    return needed <= _USABLE_OF_HOST * hardware.host_gb


def _placements(config: Config, gpus: int) -> list[Placement]:
    placements = find_placements(config, [Node("", math.inf, gpus)])
    if placements is None or config.cluster.inline:
        return [Placement(role, 0, 1.0, Node("", math.inf, 1), 0) for role in config.roles]
    return placements


def _cache_tokens(
    config: Config, estimate: Estimator, placements: list[Placement], room: float
) -> int:
    """The run's worst case if each sampling GPU has room for it, or else what they have left."""
    role = "rollout" if config.rollout.workers else "learner"
    sampling = {place.gpu for place in placements if place.role == role}
    there = [place for place in placements if place.gpu in sampling]
    least, worst = estimate.demand.least(), estimate.cache_needed(config)
    low, high = (
        fullest(estimate(with_values(config, {_CACHE: tokens})), there)[0]
        for tokens in (least, worst)
    )
    if high <= room:
        return worst
    if low >= room:
        return least
    return least + int((worst - least) * (room - low) / (high - low) / PAGE_TOKENS) * PAGE_TOKENS


def _cost(config: Config, option: dict[str, Any], estimate: Estimator) -> float:
    """Decoding is as fast as the rows that run at once, which slots and pages both limit."""
    cost = sum(_COSTS[name][value] for name, value in option.items() if name in _COSTS)
    if "rollout" not in config.roles:
        return cost
    rows, tokens, share = estimate.demand.rows(config), config.rollout.kv_cache_tokens, 1.0
    if tokens != "auto" and estimate.has_paged_cache(config):
        share = tokens / estimate.cache_needed(config)
    running = (max(rows * min(share / length, 1), 1) for length in _ROW_LENGTHS)
    return cost + fmean(_COST_OF_ONE_ROW / count for count in running)


def still_fits(
    plan: Plan, config: Config, hardware: Hardware, gpus: int, nodes: list[Node]
) -> bool:
    """Whether `config` has room on the nodes, where the plan had room on so many GPUs."""
    if not (placements := find_placements(config, nodes)):
        return False
    before = find_placements(plan.config, [Node("", math.inf, gpus)])
    if not (hardware.gpu_gb and before):
        return True
    estimate = Estimator(plan)
    room = max(_USABLE * hardware.gpu_gb, fullest(estimate(plan.config), before)[0])
    return fullest(estimate(config), placements)[0] <= room


def reduce_learner_memory(plan: Plan) -> tuple[Plan, str]:
    """A plan whose learner needs less memory, and the override that says what changed."""
    learner, longest = plan.config.learner, longest_row(plan, plan.limits)
    tokens = not_auto(learner.micro_batch_tokens)
    # Smaller micro-batches do not help with a row that fills one, so that is ruled out first.
    row = longest if learner.activations == "keep" else longest_row(plan, plan.limits.expected)
    change: tuple[str, Any]
    if tokens > max(row, _FEWEST_TOKENS):
        change = "learner.micro_batch_tokens", max(tokens // 2, _FEWEST_TOKENS)
    elif learner.activations == "keep":
        change = "learner.activations", "recompute"
    elif cache := _smaller_cache(plan):
        change = _CACHE, cache
    else:
        limit = "rollout.max_new_tokens" if plan.config.online else "data.max_response_tokens"
        raise RunError(
            f"the learner ran out of GPU memory with learner.micro_batch_tokens={tokens} and "
            f"learner.activations={learner.activations}; the longest row has {longest} tokens. Set "
            "model.quantization=nf4 or learner.zero_stage=3, or lower model.num_layers_unfrozen or "
            f"{limit}; ray-rlhf plan can advise"
        )
    return replace(plan, config=with_values(plan.config, dict([change]))), "{}={}".format(*change)


def _smaller_cache(plan: Plan) -> int | None:
    """Half of a KV cache that `auto` chose in the ranks' own memory, if it can shrink."""
    rollout = plan.config.rollout
    if rollout.workers or _CACHE not in plan.choices:
        return None
    tokens, least = not_auto(rollout.kv_cache_tokens), Estimator(plan).demand.least()
    return max(tokens // 2, least) if tokens > least else None


def fullest(sizes: dict[str, float], placements: list[Placement]) -> tuple[float, str]:
    """The GiB on the fullest GPU, and its name. Without GPUs, the same for the fullest node."""
    roles: defaultdict[str, list[str]] = defaultdict(list)
    for one in [placement for placement in placements if placement.gpus] or placements:
        roles[f"GPU {one.gpu} of {one.node.name}" if one.gpus else one.node.name].append(one.role)

    def load(own: list[str]) -> float:
        in_turns = sizes.get(IN_TURNS, 0) * ({"learner", "rollout"} <= set(own))
        return sum(sizes[role] for role in own) - in_turns

    return max((load(own), where) for where, own in roles.items())
