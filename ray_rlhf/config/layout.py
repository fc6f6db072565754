"""Dividing some cards among the roles: what `workers: auto` and `gpus: auto` become."""

import math
from typing import Any

from ray_rlhf.config.settings import Config

# Of a card that it shares, the main worker has over half, so that no two of them meet on one.
_MAIN_SHARE = 0.6


def divided(config: Config, cards: int) -> Config:
    """The settings with no `auto` left in their `workers` and `gpus`."""
    roles = {role: getattr(config, role).model_copy() for role in ("learner", "rollout", "scorer")}
    for dotted, choice in divide(config, cards).items():
        role, key = dotted.split(".")
        if getattr(roles[role], key) == "auto":
            setattr(roles[role], key, choice)
    return config.model_copy(update=roles)


def divide(config: Config, cards: int) -> dict[str, Any]:
    """By dotted name."""
    workers = _workers(config, cards)
    holds_model = {
        "learner": True,
        "rollout": "rollout" in config.roles,
        "scorer": any(reward.type == "model" for reward in config.rewards),
    }
    holders = {
        role: workers[role] if holds and getattr(config, role).gpus != 0 else 0
        for role, holds in holds_model.items()
    }
    shares = _shares(holders, cards) if cards else {}
    return {
        **{f"{role}.workers": count for role, count in workers.items()},
        **{f"{role}.gpus": shares.get(role, 0.0) if holders[role] else 0.0 for role in holders},
    }


def _workers(config: Config, cards: int) -> dict[str, int]:
    """Learning and sampling take half of the cards each, or what the other leaves."""
    learners, samplers, scorers = (
        config.learner.workers,
        config.rollout.workers if "rollout" in config.roles else 0,
        config.scorer.workers,
    )
    if samplers == "auto" and not config.online:
        samplers = 1  # only to evaluate
    if learners == "auto":
        learners = max(cards // 2 if samplers == "auto" else cards - samplers, 1)
    if samplers == "auto":
        samplers = max(cards - learners, 1)
    return {"learner": learners, "rollout": samplers, "scorer": 1 if scorers == "auto" else scorers}


def _shares(holders: dict[str, int], cards: int) -> dict[str, float]:
    learners, samplers, scorers = holders["learner"], holders["rollout"], holders["scorer"]
    if learners + samplers + scorers <= cards or learners > cards:
        return dict.fromkeys(holders, 1.0)
    if samplers and learners + samplers <= cards:
        scorer = _split(1 - _MAIN_SHARE, scorers, samplers)
        return {"learner": 1.0, "rollout": _MAIN_SHARE, "scorer": scorer}
    if learners < cards:
        main, other = 1.0, _split(1.0, samplers + scorers, cards - learners)
    else:
        main, other = _MAIN_SHARE, _split(1 - _MAIN_SHARE, samplers + scorers, cards)
    return {"learner": main, "rollout": other, "scorer": other}


def _split(room: float, workers: int, cards: int) -> float:
    """Each worker's share, where they spread over cards that have this much room."""
    return math.floor(round(1000 * room) / math.ceil(workers / cards)) / 1000
