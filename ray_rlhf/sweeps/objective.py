"""The metric by which a sweep ranks its trials."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ray_rlhf.config.ranking import direction
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import Metrics
from ray_rlhf.sweeps.settings import SweepSettings
from ray_rlhf.sweeps.trial import Reading, Trial


@dataclass(frozen=True)
class Objective:
    metric: str
    sign: int  # 1 if more is better, and otherwise -1
    max_kl: float | None

    @classmethod
    def of(cls, settings: SweepSettings, config: Config) -> Self:
        metric = settings.metric
        if metric == "auto":
            metric = "eval/reward" if "rollout" in config.roles else "eval/loss"
            if config.distills and not config.has_training_reward:
                metric = "eval/teacher_kl"
        metric, sign = direction(metric, config)
        return cls(metric, {"auto": sign, "max": 1, "min": -1}[settings.mode], settings.max_kl)

    def read(self, step: int, metrics: Metrics) -> Reading:
        error = re.sub(r"/reward_stderr$", "/stderr", f"{self.metric}_stderr")
        kls = f"{self.metric.rpartition('/')[0]}/kl", "eval/kl"
        kl = next((name for name in kls if name.startswith("eval/") and name in metrics), "kl/mean")
        figures = (metrics.get(name, math.nan) for name in (self.metric, error, kl))
        return Reading(step, *(figure if math.isfinite(figure) else None for figure in figures))

    def over_max_kl(self, reading: Reading) -> bool:
        return self.max_kl is not None and (reading.kl is None or reading.kl > self.max_kl)

    def score(self, reading: Reading) -> float | None:
        """Higher is better. None means that the trial cannot win."""
        return (
            None
            if reading.value is None or self.over_max_kl(reading)
            else self.sign * reading.value
        )

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials that can win, with the best first."""
        finished = (trial for trial in trials if trial.status == "finished")
        able = [trial for trial in finished if self.score(trial.last) is not None]
        return sorted(able, key=lambda trial: (-(self.score(trial.last) or 0), trial.trainable))
