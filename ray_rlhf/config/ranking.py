"""Whether more or less of a metric is better, for `train.keep_best` and for a sweep."""

import re

from ray_rlhf.config.settings import Config

# Losses, divergences, failures, time and memory.
_COSTS = re.compile(
    r"loss(/.+)?|kl(/mean)?|grad_norm|policy/\w+_gap|(time|memory)/.+|(.+[/_])?stderr"
    r"|missing|failed|episode/(errors|failed|timeouts)|updates/skipped"
    r"|rollout/preempted|teacher_kl"
)


def direction(given: str, config: Config) -> tuple[str, int]:
    """The metric's name without any leading `-`, and 1 if more is better or -1 if less is."""
    if given.startswith("-"):
        return given[1:], -1
    figure = re.sub(r"^(eval|reward)/", "", given)
    held_out_set, _, rest = figure.partition("/")
    if figure != given and rest and held_out_set in config.data.eval_sets:
        figure = rest
    is_reward = figure != given and figure in {reward.id for reward in config.rewards}
    return given, -1 if _COSTS.fullmatch(figure) and not is_reward else 1
