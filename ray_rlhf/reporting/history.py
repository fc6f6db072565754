"""Reading what a report shows of a run, which may be live. Its size does not grow with the run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.paths import expanded
from ray_rlhf.config.secrets import redacted_settings
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import LoggedSample, Metrics
from ray_rlhf.core.storage import Remote, is_uri
from ray_rlhf.reporting.progress import evaluation
from ray_rlhf.reporting.run_warnings import RunWarning, WarningMonitor
from ray_rlhf.store import journal
from ray_rlhf.store.parts import download_whole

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
        self.worst: dict[int, list[LoggedSample]] = {}  # of the last evaluation, by its step
        self.last: tuple[int, Metrics] | None = None
        self.warnings: list[RunWarning] = []
        self.held_out: list[str] = []  # a line for the first evaluation, and one for the last
        self._curves: dict[tuple[str, str], _Curve] = defaultdict(_Curve)
        self._monitor = WarningMonitor(config)
        self.extend(steps)

    @property
    def last_step(self) -> int:
        return self.last[0] if self.last else 0

    @property
    def metric_names(self) -> list[str]:
        return [y for (x, y), curve in self._curves.items() if x == "step" and curve.sums]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted name, and without secrets."""
        return redacted_settings(self.config)

    def extend(self, steps: Iterable[tuple[int, Metrics]]) -> None:
        judges = [str(reward.id) for reward in self.config.rewards if reward.eval_only]
        for step, metrics in steps:
            self.last = step, metrics
            self.warnings += self._monitor.check(step, metrics)
            if figures := evaluation(metrics, judges):
                self.held_out[1:] = [f"step {step}: {figures}"]
            self._add_points(step, metrics)

    def curve(self, x: str, y: str, most: int = _POINTS) -> list[list[float]]:
        """The xs and the ys, or nothing if the run lacks these metrics. `x` may be `step`."""
        return self._curves[x, y].columns(most) if (x, y) in self._curves else []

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
            self.sums, self.width = _merged(self.sums, 2), 2 * self.width
        self.sums.append([1, x, y])

    def columns(self, most: int) -> list[list[float]]:
        width = math.ceil(len(self.sums) / most)
        sums = _merged(self.sums, width) if width > 1 else self.sums
        means = ((x / count, y / count) for count, x, y in sums)
        return [[float(f"{mean:.6g}") for mean in column] for column in zip(*means, strict=True)]


def _merged(sums: list[list[float]], width: int) -> list[list[float]]:
    groups = (sums[at : at + width] for at in range(0, len(sums), width))
    return [list(map(sum, zip(*group, strict=True))) for group in groups]


class Histories:
    """Reads runs, and on later calls only the steps that they have taken since."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[bytes, History]] = {}  # by name, with its config.yaml

    def read(self, name: str, path: Path) -> list[History]:
        """The run in this folder, or a sweep's trials, or a pipeline's stages."""
        return [self._of(name if x == path else f"{name}/{x.name}", x) for x in _runs_in(path)]

    def _of(self, name: str, folder: Path) -> History:
        settings, records = (folder / "config.yaml").read_bytes(), journal.Journal(folder)
        earlier, history = self._known.get(name, (None, None))
        if history is None or earlier != settings:
            history = History(name, load_config(folder / "config.yaml"), (), {})
        steps = records.each_step(history.last_step)
        if history.last and next(steps, None) != history.last:  # the run has gone back
            history, steps = History(name, history.config, (), {}), records.each_step()
        history.extend(steps)
        history.samples, history.worst = records.first_and_last_samples(), records.worst_samples()
        self._known[name] = settings, history
        return history


@contextmanager
def local_records(uri: str, *also: str) -> Iterator[Path]:
    """A local folder with the files that `Histories` needs, and those named in `also`."""
    if not is_uri(uri):
        yield Path(expanded(uri)).resolve()
        return

    def is_wanted(name: str) -> bool:
        wanted = "config.yaml", *journal.FILES, *also
        return Path(name).name in wanted and "previous" not in Path(name).parts

    remote = Remote(uri)
    with TemporaryDirectory() as copy:
        with remote.errors_as_bad_input():
            download_whole(remote, is_wanted, Path(copy))
        yield Path(copy)


def _runs_in(path: Path) -> list[Path]:
    for pattern in ("", "trials/*/", "*/"):
        if found := sorted(path.glob(f"{pattern}{journal.FILES[0]}")):
            return [file.parent for file in found]
    return [path] if (path / "config.yaml").is_file() else []
