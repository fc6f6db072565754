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
    on_gpus = {role: count if _wants_gpu(config, role) else 0 for role, count in workers.items()}
    shares = {}
    if gpus and config.rollout.starts_vllm:
        shares = _vllm_shares(on_gpus, gpus, config.rollout.vllm.tensor_parallel)
    elif gpus:
        shares = _shares(on_gpus, gpus)
    return {
        **{f"{role}.workers": count for role, count in workers.items()},
        **{f"{role}.gpus": shares.get(role, 0.0) if on_gpus[role] else 0.0 for role in on_gpus},
    }


def fewest_gpus(config: Config) -> int:
    """The GPUs that give each rank and each sampler its own, if `workers: auto` is one of each."""
    learners, samplers = config.learner.workers, config.rollout.workers
    if samplers == "auto":
        samplers = int(_needs_sampler(config) or _overlaps(config))
    ranks = 1 if learners == "auto" else learners
    return ranks + samplers * _gpus_of_sampler(config) + _reserved_for_scorers(config)


def has_auto_workers(config: Config) -> bool:
    return any(
        settings.workers == "auto" for role, settings in config.roles.items() if role != "scorer"
    )


def _workers(config: Config, gpus: int) -> dict[str, int]:
    """By default every GPU has a rank, which also samples.

    If there are samplers, each role gets half of the GPUs, or whatever the other leaves.
    """
    learners, samplers = config.learner.workers, config.rollout.workers
    on_gpus, most = gpus > 0 and _wants_gpu(config, "learner"), config.train.batch_size
    gpus = max(gpus - _reserved_for_scorers(config), 1)
    if learners == "auto" and not (on_gpus and config.learner.has_own_gpu):
        learners = 1
    each = _gpus_of_sampler(config)
    left = gpus // 2 if learners == "auto" else max(gpus - learners, 0)
    if samplers == "auto":
        if on_gpus and not (_needs_sampler(config) or (_overlaps(config) and left)):
            samplers = 0
        elif not (on_gpus and each and config.online):
            samplers = 1
        elif config.rollout.starts_vllm and not left:  # the servers share all the learner's GPUs
            samplers = max(gpus // each, 1)
        else:
            samplers = min(max(left // each, 1), most)
    if learners == "auto":
        shared = gpus if config.rollout.starts_vllm else 1
        learners = min(max(gpus - samplers * each, 0) or shared, most)
    return {"learner": learners, "rollout": samplers, "scorer": _scorers(config)}


def _wants_gpu(config: Config, role: str) -> bool:
    has_model = {
        "learner": True,
        "rollout": "rollout" in config.roles and not config.rollout.joins_vllm,
        "scorer": config.scorer_has_teacher
        or any(reward.type == "model" for reward in config.rewards),
    }
    return has_model[role] and getattr(config, role).gpus != 0


def _needs_sampler(config: Config) -> bool:
    """Whether the ranks cannot sample, or the user has said where a sampler goes."""
    rollout = config.rollout
    return rollout.engine == "vllm" or config.learner.zero_stage == 3 or rollout.gpus != "auto"


def _overlaps(config: Config) -> bool:
    return config.online and config.rollout.max_staleness > 0


def _gpus_of_sampler(config: Config) -> int:
    if not _wants_gpu(config, "rollout"):
        return 0
    return config.rollout.vllm.tensor_parallel if config.rollout.starts_vllm else 1


def _scorers(config: Config) -> int:
    return 1 if config.scorer.workers == "auto" else config.scorer.workers


def _reserved_for_scorers(config: Config) -> int:
    """The GPUs of scorers that, by the shares which the user set, fit beside no rank."""
    scorer, rank = config.scorer.gpus, config.learner.gpus
    room = round(1 - (_MAIN_SHARE if rank == "auto" else rank), 4)
    if not _wants_gpu(config, "scorer"):
        return 0
    if scorer == "auto":
        return int(room < round(1 - _MAIN_SHARE, 4))
    return math.ceil(_scorers(config) / math.floor(1 / scorer)) if scorer > room else 0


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
