"""Showing a sweep's trials: as a table, as a CSV file, and as a verdict."""

import csv
import io
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from ray_rlhf.reporting.terminal import printable
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.trial import Trial

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_FIGURES_WIDTH, _SETTING_WIDTH = 56, 9


@dataclass(frozen=True)
class Leaderboard:
    objective: Objective
    searched: list[str]
    trials: list[Trial]

    def table(self, width: int, most: int | None = None) -> Table:
        """With `most`, only so many trials, running ones first. A narrow table omits the costs."""
        shown = self.ordered()
        if most:
            shown = sorted(shown, key=lambda one: one.status != "running")[:most]
        ends = [dotted.rpartition(".")[2] for dotted in self.searched]
        names = ends if len(set(ends)) == len(ends) else self.searched
        searched = [Column(Text(name.replace("_", " ")), overflow="fold") for name in names]
        whole = [Column(Text(name), no_wrap=True) for name in self.heads([])]
        table = Table(whole[0], *searched, *whole[1:], box=None, padding=(0, 1, 0, 0))
        for trial in shown:
            table.add_row(*(Text(printable(cell)) for cell in self.cells(trial)))
        if width < _FIGURES_WIDTH + _SETTING_WIDTH * len(searched):
            del table.columns[-4], table.columns[-2]
        return table

    def ordered(self) -> list[Trial]:
        ranked = self.objective.ranked(self.trials)
        return ranked + sorted((t for t in self.trials if t not in ranked), key=lambda t: -t.steps)

    def heads(self, searched: list[str]) -> list[str]:
        return ["trial", *searched, self.objective.metric, "KL", "trained", "steps", "s", "status"]

    def cells(self, trial: Trial) -> list[str]:
        cells = [trial.name, *(short(trial.values[dotted]) for dotted in self.searched)]
        cells += [_figure(trial), "" if trial.last.kl is None else f"{trial.last.kl:z.2f}"]
        cells += [f"{trial.trainable or 0:,}", str(trial.steps), f"{trial.seconds:.0f}"]
        return [*cells, self.status(trial)]

    def spreadsheet(self) -> str:
        text = io.StringIO()
        rows = csv.writer(text)
        figures = self.objective.metric, "stderr", "kl", "trainable_parameters", "steps", "seconds"
        rows.writerow(_cells(["trial", "status", *self.searched, *figures, "cause"]))
        for trial in self.trials:
            values = (trial.values[dotted] for dotted in self.searched)
            cells = [trial.name, self.status(trial), *(_spelt(value) for value in values)]
            cells += [*trial.last[1:], trial.trainable, trial.steps, round(trial.seconds, 1)]
            rows.writerow(_cells([*cells, trial.cause]))
        return text.getvalue()

    def status(self, trial: Trial) -> str:
        over = trial.status in ("finished", "stopped") and self.objective.over_max_kl(trial.last)
        return "over max_kl" if over else trial.status

    def outcome(self, trial: Trial) -> str:
        if trial.status == "failed":
            return f"failed: {trial.cause}"
        kl = "" if trial.last.kl is None else f", KL {trial.last.kl:z.2f}"
        result = f"{self.objective.metric} {_figure(trial)}{kl}"
        return f"{self.status(trial)} at step {trial.steps}: {result}"

    def verdict(self) -> list[str]:
        """Lines that name the winner, which must exist, and the trials that tie with it."""
        best, *others = self.objective.ranked(self.trials)
        lines = [f"The best is trial {best.name}: {self.objective.metric} {_figure(best)}"]
        lines.append(f"  with {settings_of(best)}")
        if close := [other for other in others if _tied(best, other)]:
            names = ", ".join(other.name for other in close)
            lines.append(f"Within the standard error of it, and so perhaps as good: {names}")
        elif others and best.last.stderr is None:
            lines.append(
                f"{self.objective.metric} has no standard error, so its lead may be chance"
            )
        return lines


def settings_of(trial: Trial) -> str:
    return " ".join(f"{dotted}={short(value)}" for dotted, value in trial.values.items())


def _tied(one: Trial, other: Trial) -> bool:
    """Whether they differ by less than the standard error of their difference."""
    gap = abs((one.last.value or 0) - (other.last.value or 0))
    return gap <= math.hypot(one.last.stderr or 0, other.last.stderr or 0)


def _figure(trial: Trial) -> str:
    _, value, error, _ = trial.last
    return ("" if value is None else f"{value:z.3f}") + ("" if error is None else f" ± {error:.3f}")


def short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(_spelt(value))


def _spelt(value: Any) -> Any:
    return value if type(value) in (str, int, float) else json.dumps(value, ensure_ascii=False)


def _cells(values: Iterable[Any]) -> list[Any]:
    """Escape text that a spreadsheet would run as a formula."""
    return [f"'{v}" if isinstance(v, str) and v.startswith(_FORMULA_STARTS) else v for v in values]
