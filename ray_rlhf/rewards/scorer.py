"""All of a run's rewards: each one called, checked, and summed by weight."""

import math
import pkgutil
from collections.abc import Collection
from typing import Any

from ray_rlhf.config.env import ENV_REWARD
from ray_rlhf.config.rewards import BaseReward
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.config.user_code import user_errors, user_traceback
from ray_rlhf.envs.forms import has_reward
from ray_rlhf.envs.schemas import environment_class
from ray_rlhf.errors import RewardError
from ray_rlhf.records import Sample, Scores
from ray_rlhf.redaction import scrubbing_errors
from ray_rlhf.rewards.base import Batch, Reward
from ray_rlhf.rewards.deadline import RewardTimeout, within

# By name, so that a scorer with no model among its rewards never imports torch.
KINDS = {
    "model": "ray_rlhf.rewards.model:Classifier",
    "function": "ray_rlhf.rewards.function:Function",
    "math": "ray_rlhf.rewards.maths:Maths",
    "http": "ray_rlhf.rewards.http:Http",
    "judge": "ray_rlhf.rewards.judge:Judge",
    "code": "ray_rlhf.rewards.code:Code",
}
_TEACHER = "ray_rlhf.models.teacher:Teacher"


@scrubbing_errors()
def check_rewards(config: Config, columns: Collection[str]) -> None:
    """Raise any error in the rewards' settings that shows without loading a model."""
    for settings in expanded(config.rewards):
        pkgutil.resolve_name(KINDS[settings.type]).check(settings, config, columns)


class Scorer:
    """A chunk of samples goes in, and each reward's scores and their weighted sum come out.

    In distillation it also runs the teacher, unless that is an adapter in the learner.
    """

    @scrubbing_errors()
    def __init__(self, config: Config, sampled: bool = True) -> None:
        """Unless the responses were `sampled`, there is no teacher and no environment."""
        self.rewards: list[tuple[BaseReward, Reward]] = [
            (settings, pkgutil.resolve_name(KINDS[settings.type])(settings, config))
            for settings in expanded(config.rewards)
        ]
        kind = environment_class(config.env) if config.env and sampled else None
        self.env_rewards = bool(kind and config.env and has_reward(kind, config.env))
        runs_teacher = sampled and config.scorer_has_teacher
        self.teacher = pkgutil.resolve_name(_TEACHER)(config) if runs_teacher else None

    @scrubbing_errors()
    def score(self, samples: list[Sample], step: int, evaluating: bool) -> Scores:
        total: list[float | None] = [None] * len(samples)
        by_reward: dict[str, list[float | None]] = {}
        measures: dict[str, list[float]] = {}
        # A failed episode is left out, so no reward sees it.
        kept = {row: one for row, one in enumerate(samples) if not one.response.failed}
        if self.env_rewards:
            own = {row: one.response.episode for row, one in kept.items()}
            total = [one.reward if (one := own.get(row)) else None for row in range(len(samples))]
            by_reward[ENV_REWARD] = list(total)
        for settings, reward in self.rewards:
            if settings.eval_only and not evaluating:
                continue
            batch = Batch(list(kept.values()), step)
            found = dict(zip(kept, _call(settings, reward, batch) if kept else (), strict=True))
            by_reward[str(settings.id)] = scores = [found.get(row) for row in range(len(samples))]
            measures |= {f"{settings.id}/{name}": values for name, values in batch.measures.items()}
            for index, score in enumerate(scores):
                if score is not None and not settings.eval_only:
                    total[index] = (total[index] or 0.0) + settings.weight * score
        return Scores(total, by_reward, measures, self.teacher(samples) if self.teacher else [])


def _call(settings: BaseReward, reward: Reward, batch: Batch) -> list[float | None]:
    who = f"the reward '{settings.id}'"
    try:
        with user_errors(who, RewardError):
            result = within(settings.timeout, lambda: reward(batch))
    except RewardTimeout as timeout:
        stack = user_traceback(timeout).splitlines()[1:-1][:12]
        message = f"{who} gave no answer within its `timeout` of {settings.timeout:g} s"
        raise RewardError("\n".join([message, *stack])) from None

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardError(f"{who} should return a score for each sample, not {result!r:.80}")
    if len(values) != len(batch.samples):
        raise RewardError(f"{who} returned {len(values)} scores for {len(batch.samples)} samples")
    values = [_summed(value) for value in values]
    for sample, value in zip(batch.samples, values, strict=True):
        if value is not None and not _is_finite_number(value):
            raise RewardError(
                f"{who} returned {value!r:.80} for the response {sample.response.text!r:.80}; "
                "a score is a finite number, or None where the reward does not apply"
            )
    return [None if value is None else float(value) for value in values]


def _summed(value: Any) -> Any:
    """trlx lets a reward give a list with a number for each token."""
    per_token = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(per_token, list | tuple) and all(map(_is_finite_number, per_token))
    return math.fsum(per_token) if is_list else value


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False
