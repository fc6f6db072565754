"""From each reward's outcomes to a sample's total: a score, "does not apply", or a failure."""

from dataclasses import replace

from ray_rlhf.config.env import ENV_REWARD
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.input_limits import SCORE
from ray_rlhf.core.records import Failed, Outcome, Scores


def summed(config: Config, outcomes: dict[str, list[Outcome]], samples: int) -> Scores:
    """The weighted sum of the training rewards, where a failure counts as its reward's worst score.

    That is the highest score if the weight is negative.
    """
    settings = {reward.id: reward for reward in config.rewards}
    scores = Scores([None] * samples, {}, {}, failures=[None] * samples, outcomes=outcomes)
    for name, column in outcomes.items():
        reward = None if name == ENV_REWARD and config.has_environment else settings[name]
        weight = reward.weight if reward else 1.0
        known = [outcome for outcome in column if isinstance(outcome, int | float)]
        if not (reward or known) and config.has_agent and _has_training_rewards(config):
            continue  # the agent returns text
        known += [0.0, 1.0] if reward and reward.is_bounded else [0.0]
        largest = max(known, key=abs)
        if abs(largest) * max(abs(weight), 1) > SCORE.most:  # the learner squares it in float32
            what = f"the reward '{name}' gave {largest:g}, which with its weight of {weight:g}"
            raise RewardError(f"{what} is over {SCORE}")
        worst = max(known) if weight < 0 else min(known)
        values = [worst if isinstance(outcome, Failed) else outcome for outcome in column]
        scores.by_reward[name] = values
        if reward and reward.eval_only:
            continue
        for row, (outcome, value) in enumerate(zip(column, values, strict=True)):
            if value is not None:
                scores.total[row] = (scores.total[row] or 0.0) + weight * value
            if isinstance(outcome, Failed) and weight:
                scores.failures[row] = scores.failures[row] or outcome.cause
    return scores


def _has_training_rewards(config: Config) -> bool:
    return any(not reward.eval_only for reward in config.rewards)


def joined(config: Config, chunks: list[Scores]) -> Scores:
    """A batch's scores. They are summed again, as the worst score is the whole batch's."""
    outcomes = {
        name: [outcome for chunk in chunks for outcome in chunk.outcomes[name]]
        for name in chunks[0].outcomes
    }
    scores = summed(config, outcomes, sum(len(chunk.total) for chunk in chunks))
    for chunk in chunks:
        scores.teacher.extend(chunk.teacher)
        for name, measured in chunk.measures.items():
            scores.measures.setdefault(name, []).extend(measured)
    return scores


def merged(config: Config, scores: Scores, more: Scores) -> Scores:
    """The same samples' scores by two sets of rewards, in the order of the settings."""
    found = scores.outcomes | more.outcomes
    names = (ENV_REWARD, *(str(reward.id) for reward in config.rewards))
    whole = summed(config, {name: found[name] for name in names if name in found}, len(more.total))
    return replace(whole, measures=scores.measures | more.measures, teacher=scores.teacher)
