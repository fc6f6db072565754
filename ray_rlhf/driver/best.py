"""`train.keep_best`: the metric by which a run's evaluations are compared."""

import math
from dataclasses import dataclass

from ray_rlhf.config.base import suggest
from ray_rlhf.config.ranking import direction
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import BestStep, Metrics, is_evaluated
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.planning.plan import Plan


@dataclass(frozen=True)
class Criterion:
    config: Config
    metric: str
    sign: int  # 1 if more is better, and otherwise -1

    def value(self, step: int, metrics: Metrics) -> float | None:
        """None if the step was not evaluated, or its value is not finite."""
        value = metrics.get(self.metric, math.nan) if self._judges(step, metrics) else math.nan
        return value if math.isfinite(value) else None

    def new_best(self, step: int, metrics: Metrics, best: BestStep | None) -> BestStep | None:
        """The step's record, if it beats `best`. A tie goes to the earlier step."""
        if not best and self._judges(step, metrics) and self.metric not in metrics:
            hint = suggest(self.metric, metrics)
            raise InputError(f"train.keep_best: the run reports no {self.metric}; {hint}")
        value = self.value(step, metrics)
        if value is None or (best and self.sign * value <= self.sign * best.value):
            return None
        return BestStep(step, self.metric, value)

    def _judges(self, step: int, metrics: Metrics) -> bool:
        if self.metric.startswith("eval/"):
            return is_evaluated(metrics)
        return step > 0 and self.config.evaluates_after(step)


def criterion_of(plan: Plan) -> Criterion | None:
    """None if the run keeps no best step. Raises if the settings need one that it cannot have."""
    config, held_out = plan.config, plan.data.held_out
    given = config.train.keep_best
    if not (given := _auto_metric(config, held_out) if given == "auto" else given):
        if config.train.patience:
            raise InputError("train.patience needs train.keep_best, and held-out data for `auto`")
        return None
    metric, sign = direction(given, config)
    if metric.startswith("eval/") and not held_out:
        raise InputError(f"train.keep_best: {metric} needs data.eval or data.eval_fraction")
    return Criterion(config, metric, sign)


def _auto_metric(config: Config, held_out: HeldOut) -> str | None:
    for prefix, rows in held_out.by_prefix().items():
        if rows.prompts and config.has_training_reward:
            return f"{prefix}reward"
        if rows.prompts and config.distills:
            return f"{prefix}teacher_kl"
        if rows.examples and not config.online:
            return f"{prefix}loss"
    return None
