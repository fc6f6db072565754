"""Stopping a run that learns nothing for want of scores."""

from collections import Counter

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.records import Scores

_STEPS = 3
# Where the rewards apply to few rows, a few steps in a row may have none of those.
_STEPS_IF_SOME_APPLY = 10


class ScoreWatch:
    """Raises after several steps in a row in which most samples failed, or none had a score."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.starved = 0  # steps in a row
        self.any_scored = False

    def check(self, scores: Scores, step: int) -> None:
        causes = Counter(filter(None, scores.failures))
        failed, samples = causes.total(), len(scores.total)
        mostly_failed = 2 * failed > samples
        if not mostly_failed and (self.config.distills or self._can_compare(scores.total)):
            self.starved, self.any_scored = 0, True
            return
        self.starved += 1
        limit = _STEPS_IF_SOME_APPLY if self.any_scored and not mostly_failed else _STEPS
        is_whole_run = self.starved == step == not_auto(self.config.train.steps)
        if self.starved < limit and not is_whole_run:
            return
        cause = (
            f"the rewards ({', '.join(scores.by_reward)}) returned None for "
            f"{scores.total.count(None)} of {samples} samples, which left nothing to compare"
        )
        if self.config.has_agent and not self.config.rewards:
            cause += ". An agent's reward is a number that it returns, and text needs `rewards`"
        if mostly_failed:
            cause = f"{failed} of {samples} samples failed, most as {causes.most_common(1)[0][0]}"
        raise RewardError(
            f"too few samples have had a score since step {step - self.starved + 1}. At step "
            f"{step}, {cause}. `ray-rlhf score` tries the rewards without training"
        )

    def _can_compare(self, totals: list[float | None]) -> bool:
        """Whether some group has enough scores for a baseline."""
        size, least = self.config.group_size, getattr(self.config.algorithm, "smallest_group", 1)
        groups = (totals[at : at + size] for at in range(0, len(totals), size))
        return any(size - group.count(None) >= min(least, size) for group in groups)
