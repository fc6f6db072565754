"""Checking a sweep before its first trial."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import product
from math import prod
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

from ray_rlhf.config.base import suggest
from ray_rlhf.config.secrets import redacted
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.records import StepResult
from ray_rlhf.store.record import changes, changes_scores, recorded_settings
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.settings import SweepSettings
from ray_rlhf.sweeps.space import Range

if TYPE_CHECKING:
    from ray_rlhf.config.settings import Config
    from ray_rlhf.data.tokenized import HeldOut
    from ray_rlhf.planning.plan import Plan
    from ray_rlhf.sweeps.planner import Planned

T = TypeVar("T")
_TRIES = 32


def check_space(space: dict[str, Range], build: Callable[[dict[str, Any]], T]) -> list[T]:
    """Call `build` on a few points that together cover every value in the space.

    A value is refused only if it fails in every combination, since settings can rule each other
    out.
    """
    found: list[tuple[dict[str, Any], T]] = []
    faults: list[tuple[str, InputError]] = []
    for dotted, span in space.items():
        for value in span.test_values:
            if any(point[dotted] == value for point, _ in found):
                continue
            for point in _points_with(space, dotted, value):
                try:
                    found.append((point, build(point)))
                    break
                except InputError as error:
                    fault = (
                        f"space.{dotted}: no trial can have {redacted(dotted, value)!r}: ",
                        error,
                    )
            else:
                faults.append(fault)
    if faults:
        raise InputError(f"{faults[0][0] if found else ''}{faults[0][1]}")
    return [built for _, built in found]


def _points_with(space: dict[str, Range], dotted: str, value: Any) -> list[dict[str, Any]]:
    axes = [[value] if key == dotted else s.test_values for key, s in space.items()]
    random = Random(0)
    if prod(map(len, axes)) <= _TRIES:
        points = list(product(*axes))
    else:
        points = [tuple(map(random.choice, axes)) for _ in range(_TRIES)]
    return [dict(zip(space, point, strict=True)) for point in points]


def rankable(plan: Plan) -> list[str]:
    """The metrics of this run that a sweep can rank by."""
    config = plan.config
    names = ["loss", "grad_norm", "time/step"]
    if config.online:
        if config.has_training_reward:
            names.append("reward/mean")
        names += ["kl/mean", "response/length"]
        if config.distills:
            names.append("teacher_kl")
        names += [f"reward/{reward.id}" for reward in config.rewards if not reward.eval_only]
    for prefix, rows in plan.data.held_out.by_prefix().items():
        names += [prefix + name for name in _evaluated(config, rows)]
    return names


def _evaluated(config: Config, rows: HeldOut) -> list[str]:
    """The metrics of one held-out set, without their prefix."""
    names, samples = [], config.eval.samples_per_prompt
    if rows.prompts:
        if config.has_training_reward:
            names.append("reward")
        names += ["length", *(str(reward.id) for reward in config.rewards)]
        if any(reward.type == "math" for reward in config.rewards):
            names.append("accuracy")
        if config.online:
            names.append("kl")
        if config.distills:
            names.append("teacher_kl")
        if samples > 1 and (config.rewards or config.has_training_reward):
            names += ["pass@1", f"pass@{samples}", "pass@k"]
    if rows.examples and not config.online:
        names.append("loss")
        if config.algorithm.learns_from in ("pairs", "labels"):
            names += ["accuracy", "margin"]
    return names


def check_objective(objective: Objective, plan: Plan) -> None:
    config, known = plan.config, rankable(plan)
    if objective.metric.startswith("eval/") and not plan.data.held_out:
        raise InputError(f"metric: {objective.metric} needs data.eval or data.eval_fraction")
    # The user's own algorithm may add metrics, so `check_reported` checks those.
    if objective.metric not in known and config.algorithm.name != "custom":
        raise InputError(
            f"metric: a sweep of {config.algorithm.name} cannot rank by {objective.metric}; "
            f"{suggest(objective.metric, known)}"
        )
    if objective.max_kl is not None and not config.online:
        raise InputError(f"max_kl: {config.algorithm.name} reports no KL")


def check_one_reward(objective: Objective, planned: list[Planned]) -> None:
    """Refuse a space in which the trials would be ranked by different rewards."""
    first, *others = (recorded_settings(point.plan.config) | point.inputs for point in planned)
    for record, config in zip(others, (point.plan.config for point in planned[1:]), strict=True):
        for name, *_ in changes(first, record, config):
            if name.startswith("rewards.") and changes_scores(name, objective.metric, config):
                raise InputError(
                    f"space: the trials differ in {name}, so their {objective.metric} would not "
                    "compare; add a reward with `eval_only: true`, and set metric to eval/<its id>"
                )


def check_reported(metric: str, result: StepResult) -> None:
    """Raise at the first step that should have the metric, and lacks it."""
    if result.step == (0 if metric.startswith("eval/") else 1) and metric not in result.metrics:
        raise RunError(f"it reports no {metric}; {suggest(metric, result.metrics)}")


def fairness_notes(settings: SweepSettings, objective: Objective) -> list[str]:
    """Notes on anything that makes the trials' ranking unfair."""
    if not objective.metric.startswith("eval/"):
        return [f"{objective.metric} is of a trial's last step, and not of held-out data"]
    changing = r"algorithm|data(?!\.train)"
    if not objective.metric.endswith("/loss"):
        changing = r"env|data(?!\.train)|rollout($|\.(top_|stop|max_new))"
    if objective.metric.endswith("/teacher_kl"):
        changing += r"|algorithm\.teacher$|rollout\.temperature"
    return [
        f"{dotted} may change what {objective.metric} measures, and not only how well a trial does"
        for dotted in settings.space
        if re.match(changing, dotted)
    ]
