"""Allocating GPUs to the roles: what `workers: auto` and `gpus: auto` become."""

import math
from typing import Any

from ray_rlhf.config.base import only_auto, with_values
from ray_rlhf.config.settings import Config

# On a shared GPU the main worker gets over half, so that Ray never puts two of them together.
_MAIN_SHARE = 0.6
_VLLM_SHARE = 0.3  # beside a learner rank; the rest is for scorers


def allocated(config: Config, gpus: int) -> Config:
    """The config with no `auto` left in any role's `workers` and `gpus`."""
    return with_values(config, only_auto(config, allocate(config, gpus)))


def allocate(config: Config, gpus: int) -> dict[str, Any]:
    """Each role's `workers` and `gpus`, by dotted name."""
    workers = _workers(config, gpus)
    has_model = {
        "learner": True,
        "rollout": "rollout" in config.roles and not config.rollout.joins_vllm,
        "scorer": config.scorer_has_teacher or any(one.type == "model" for one in config.rewards),
    }
    on_gpus = {
        role: workers[role] if has and getattr(config, role).gpus != 0 else 0
        for role, has in has_model.items()
    }
    shares = {}
    if gpus and config.rollout.starts_vllm:
        shares = _vllm_shares(on_gpus, gpus, config.rollout.vllm.tensor_parallel)
    elif gpus:
        shares = _shares(on_gpus, gpus)
    return {
        **{f"{role}.workers": count for role, count in workers.items()},
        **{f"{role}.gpus": shares.get(role, 0.0) if on_gpus[role] else 0.0 for role in on_gpus},
    }


def _workers(config: Config, gpus: int) -> dict[str, int]:
    """Learner and samplers get half of the GPUs each, or whatever the other leaves."""
    learners, scorers = config.learner.workers, config.scorer.workers
    samplers = config.rollout.workers if "rollout" in config.roles else 0
    if samplers == "auto" and (not config.online or config.rollout.joins_vllm):
        samplers = 1  # only to evaluate, or to call the servers
    if config.rollout.engine == "vllm":
        each = config.rollout.vllm.tensor_parallel * config.rollout.starts_vllm
        # A role that would be left no GPUs of its own shares all of them.
        if samplers == "auto":
            left = gpus // 2 if learners == "auto" else max(gpus - learners, 0)
            samplers = max(left // each or gpus // each * (not left), 1)
        if learners == "auto":
            learners = max(gpus - samplers * each, 0) or max(gpus, 1)
    if learners == "auto":
        learners = max(gpus // 2 if samplers == "auto" else gpus - samplers, 1)
    if samplers == "auto":
        samplers = max(gpus - learners, 1)
    return {"learner": learners, "rollout": samplers, "scorer": 1 if scorers == "auto" else scorers}


def _shares(workers: dict[str, int], gpus: int) -> dict[str, float]:
    """The share of a GPU that one worker of each role gets."""
    learners, samplers, scorers = workers["learner"], workers["rollout"], workers["scorer"]
    if learners + samplers + scorers <= gpus or learners > gpus:
        return dict.fromkeys(workers, 1.0)
    if samplers and learners + samplers <= gpus:
        scorer = _split(1 - _MAIN_SHARE, scorers, samplers)
        return {"learner": 1.0, "rollout": _MAIN_SHARE, "scorer": scorer}
    if learners < gpus:
        main, other = 1.0, _split(1.0, samplers + scorers, gpus - learners)
    else:
        main, other = _MAIN_SHARE, _split(1 - _MAIN_SHARE, samplers + scorers, gpus)
    return {"learner": main, "rollout": other, "scorer": other}


def _vllm_shares(workers: dict[str, int], gpus: int, tensor_parallel: int) -> dict[str, float]:
    """The rollout worker's share is of each of its server's GPUs."""
    learners, shards = workers["learner"], workers["rollout"] * tensor_parallel
    if max(learners, shards) > gpus:  # it will be refused
        return dict.fromkeys(workers, 1.0)
    if learners + shards <= gpus:
        return _shares(workers | {"rollout": shards}, gpus)
    room = 1 - _MAIN_SHARE - _VLLM_SHARE
    scorer = _split(room, max(workers["scorer"], 1), max(learners, shards))
    return {"learner": _MAIN_SHARE, "rollout": _VLLM_SHARE, "scorer": scorer}


def _split(room: float, workers: int, gpus: int) -> float:
    """Each worker's share, when they spread over GPUs that each have this much room left."""
    return math.floor(round(1000 * room) / math.ceil(workers / gpus)) / 1000
