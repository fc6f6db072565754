"""What a report knows of a run. Its size does not depend on the run's length."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import LoggedSample, Metrics
from ray_rlhf.reporting.progress import evaluation
from ray_rlhf.reporting.run_warnings import RunWarning, WarningMonitor

_POINTS = 500
TRUNCATED = "1 - response/ended"  # a curve that is not a stored metric
REWARD_AGAINST_KL = "kl/mean", "reward/mean"  # the one curve that is not against the step


class History:
    """`samples` are those of the first step that has some, and of the last."""

    def __init__(
        self,
        name: str,
        config: Config,
        steps: Iterable[tuple[int, Metrics]],
        samples: dict[int, list[LoggedSample]],
    ) -> None:
        self.name, self.config, self.samples = name, config, samples
        self.last_step = 0
        self.warnings: list[RunWarning] = []
        self.held_out: list[str] = []  # a line for the first evaluation, and one for the last
        self._curves: dict[tuple[str, str], _Curve] = defaultdict(_Curve)
        monitor = WarningMonitor(config)
        judges = [str(reward.id) for reward in config.rewards if reward.eval_only]
        for step, metrics in steps:
            self.last_step = step
            self.warnings += monitor.check(step, metrics)
            if figures := evaluation(metrics, judges):
                self.held_out[1:] = [f"step {step}: {figures}"]
            self._add_points(step, metrics)

    def curve(self, x: str, y: str) -> list[list[float]]:
        """The xs and the ys, or nothing if the run lacks these metrics. `x` may be `step`."""
        return self._curves[x, y].columns()

    def _add_points(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._curves["step", name].add(step, value)
        self._curves["step", TRUNCATED].add(step, 1 - metrics.get("response/ended", math.nan))
        kl, reward = (metrics.get(name, math.nan) for name in REWARD_AGAINST_KL)
        self._curves[REWARD_AGAINST_KL].add(kl, reward)


class _Curve:
    """Each point is the mean of `width` steps. With too many points, neighbours are merged."""

    def __init__(self) -> None:
        self.width = 1
        self.sums: list[list[float]] = []  # each point's count, and the sums of its xs and ys

    def add(self, x: float, y: float) -> None:
        if not (math.isfinite(x) and math.isfinite(y)):
            return
        if self.sums and (last := self.sums[-1])[0] < self.width:
            last[:] = last[0] + 1, last[1] + x, last[2] + y
            return
        if len(self.sums) == _POINTS:
            pairs = zip(self.sums[::2], self.sums[1::2], strict=True)
            self.sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
            self.width *= 2
        self.sums.append([1, x, y])

    def columns(self) -> list[list[float]]:
        means = ((x / count, y / count) for count, x, y in self.sums)
        return [[float(f"{mean:.6g}") for mean in column] for column in zip(*means, strict=True)]
