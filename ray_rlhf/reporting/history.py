"""What a report knows of a run."""

import math
from dataclasses import dataclass
from statistics import fmean

from ray_rlhf.config.settings import Config
from ray_rlhf.records import LoggedSample, Metrics
from ray_rlhf.reporting.run_warnings import RunWarning, WarningMonitor

_POINTS = 500
TRUNCATED = "1 - response/ended"  # a curve that is not a stored metric


@dataclass(frozen=True)
class History:
    name: str
    config: Config
    steps: dict[int, Metrics]
    samples: dict[int, list[LoggedSample]]  # of the first step that has some, and of the last

    def warnings(self) -> list[RunWarning]:
        monitor = WarningMonitor(self.config)
        return [one for step, line in self.steps.items() for one in monitor.check(step, line)]

    def curve(self, *names: str) -> list[list[float]]:
        """A column for each metric, or `step`. On a long run, a point is the mean of several."""
        lines = (
            line | {"step": step, TRUNCATED: 1 - line.get("response/ended", math.nan)}
            for step, line in self.steps.items()
        )
        points = [[line.get(name, math.nan) for name in names] for line in lines]
        points = [point for point in points if all(map(math.isfinite, point))]
        size = math.ceil(len(points) / _POINTS) or 1
        return [
            [float(f"{fmean(column[at : at + size]):.6g}") for at in range(0, len(column), size)]
            for column in zip(*points, strict=True)
        ]
