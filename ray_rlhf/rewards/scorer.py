"""All of a run's rewards: each one called, checked, and summed by weight."""

import math
import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ray_rlhf.config.env import ENV_REWARD
from ray_rlhf.config.rewards import BaseReward
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.config.user_code import user_errors, user_traceback
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.input_limits import SCORE
from ray_rlhf.core.records import Failed, Outcome, Sample, Scores
from ray_rlhf.core.redaction import scrubbing_errors
from ray_rlhf.envs.forms import has_reward
from ray_rlhf.envs.schemas import environment_class
from ray_rlhf.rewards.base import Batch, Reward
from ray_rlhf.rewards.deadline import RewardTimeout, within
from ray_rlhf.rewards.outcomes import summed

# By name, so that a scorer with no model among its rewards never imports torch.
KINDS = {
    "model": "ray_rlhf.rewards.model:Classifier",
    "function": "ray_rlhf.rewards.function:Function",
    "math": "ray_rlhf.rewards.maths:Maths",
    "http": "ray_rlhf.rewards.http:Http",
    "judge": "ray_rlhf.rewards.judge:Judge",
    "code": "ray_rlhf.rewards.code:Code",
}
_TEACHER = "ray_rlhf.rewards.teacher:Teacher"


@scrubbing_errors()
def check_rewards(config: Config, columns: Collection[str]) -> None:
    """Raise any error in the rewards' settings that shows without loading a model."""
    for settings in expanded(config.rewards, "rewards"):
        pkgutil.resolve_name(KINDS[settings.type]).check(settings, config, columns)


class Scorer:
    """A chunk of samples goes in, and each reward's scores and their weighted sum come out.

    In distillation it also runs the teacher, unless that is an adapter in the learner.
    """

    @scrubbing_errors()
    def __init__(self, config: Config, sampled: bool = True) -> None:
        """Unless the responses were `sampled`, there is no teacher and no environment."""
        self.config = config
        self.rewards: list[tuple[BaseReward, Reward]] = [
            (settings, pkgutil.resolve_name(KINDS[settings.type])(settings, config))
            for settings in expanded(config.rewards, "rewards")
        ]
        kind = environment_class(config.env) if config.env and sampled else None
        self.env_rewards = bool(kind and config.env and has_reward(kind, config.env))
        self.env_rewards |= sampled and config.has_agent
        runs_teacher = sampled and config.scorer_has_teacher
        self.teacher = pkgutil.resolve_name(_TEACHER)(config) if runs_teacher else None

    @scrubbing_errors()
    def score(self, samples: list[Sample], step: int, evaluating: bool) -> Scores:
        outcomes: dict[str, list[Outcome]] = {}
        measures: dict[str, list[float]] = {}
        # No reward sees a failed episode, which fails them all.
        kept = {row: sample for row, sample in enumerate(samples) if not sample.response.failed}
        of_episodes = [_episode_outcome(sample) for sample in samples]
        if self.env_rewards:
            outcomes[ENV_REWARD] = of_episodes
        for settings, reward in self.rewards:
            if settings.eval_only and not evaluating:
                continue
            batch = Batch(list(kept.values()), step)
            found = dict(zip(kept, _call(settings, reward, batch) if kept else (), strict=True))
            outcomes[str(settings.id)] = [found.get(*pair) for pair in enumerate(of_episodes)]
            measures |= {f"{settings.id}/{name}": values for name, values in batch.measures.items()}
        teacher = self.teacher(samples) if self.teacher else []
        scores = summed(self.config, outcomes, len(samples))
        return replace(scores, measures=measures, teacher=teacher)


def _episode_outcome(sample: Sample) -> Outcome:
    """A failure before the policy's first turn is not the policy's, so it gets no score."""
    if not (episode := sample.response.episode):
        return None
    if episode.interrupted:
        return Failed("the agent raised when it reached env.max_turns or env.max_tokens")
    if not episode.failure:
        return episode.reward
    return Failed(episode.failure.cause) if episode.messages else None


def _call(settings: BaseReward, reward: Reward, batch: Batch) -> list[Outcome]:
    who = f"the reward '{settings.id}'"
    try:
        with user_errors(who, RewardError):
            result = within(settings.seconds_for(len(batch.samples)), lambda: reward(batch))
    except RewardTimeout as timeout:
        stack = user_traceback(timeout).splitlines()[1:-1][:12]
        message = f"{who} gave no answer within its `timeout` of {settings.timeout:g} s"
        raise RewardError("\n".join([message, *stack])) from None

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardError(f"{who} should return a score for each sample, not {result!r:.80}")
    if len(values) != len(batch.samples):
        raise RewardError(f"{who} returned {len(values)} scores for {len(batch.samples)} samples")
    values = _tokens_summed(values, batch.samples, who)
    outcomes: list[Outcome] = []
    for sample, value in zip(batch.samples, values, strict=True):
        if isinstance(value, Failed):
            outcomes.append(Failed(f"{who} failed: {value.cause}"))
        elif value is None or _is_finite_number(value):
            outcomes.append(None if value is None else float(value))
        else:
            raise RewardError(
                f"{who} returned {value!r:.80} for the response {sample.response.text!r:.80}; "
                "a score is a finite number, None where the reward does not apply, or "
                "ray_rlhf.Failed(cause)"
            )
    return outcomes


def _tokens_summed(values: Sequence[Any], samples: list[Sample], who: str) -> list[Any]:
    """trlx lets a reward give a list with a number for each token. Other lists are refused.

    Such a reward may tokenise the text again, so its lists are only about as long as the responses.
    """
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    lists = {
        row: value
        for row, value in enumerate(values)
        if isinstance(value, list | tuple) and all(map(_is_finite_number, value))
        if value or not samples[row].response.text
    }
    widths = {len(value) for value in lists.values()}
    if len(widths) == 1 and (width := widths.pop()) > 1:
        longest = max(samples[row].response.length for row in lists)
        are_probabilities = all(
            min(value) > 0 and math.isclose(sum(value), 1, abs_tol=0.01) for value in lists.values()
        )
        if longest > 2 * width + 1 or (are_probabilities and longest != width):
            raise RewardError(
                f"{who} returned {width} numbers for each sample, whose responses have up to "
                f"{longest} tokens; return one score for each, such as one label's probability"
            )
    return [_sum(lists[row]) if row in lists else value for row, value in enumerate(values)]


def _sum(scores: Sequence[float]) -> float:
    """A score past the limit is returned instead, to be refused, since the sum may overflow."""
    largest = max(scores, key=abs, default=0.0)
    return largest if abs(largest) > SCORE.most else math.fsum(scores)


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
