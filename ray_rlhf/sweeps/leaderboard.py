"""Showing a sweep's trials: as a table, as a CSV file, and as a verdict."""

import csv
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rich.table import Table
from rich.text import Text

from ray_rlhf.config.secrets import redacted
from ray_rlhf.reporting.terminal import printable
from ray_rlhf.sweeps.confounding import confounded
from ray_rlhf.sweeps.noise import TrialReading, p_value
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.trial import NO_READING, Reading, Trial

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_COSTS = ("trained", "s")  # the columns that a narrow table omits
_SETTING_WIDTH = 9
_LEVEL = 0.05  # how often noise alone may name a sole winner


class Column(NamedTuple):
    head: str
    cells: list[str]
    is_setting: bool = False


@dataclass(frozen=True)
class Leaderboard:
    objective: Objective
    searched: list[str]
    trials: list[Trial]

    @classmethod
    def of(cls, objective: Objective, trials: list[Trial], space: Iterable[str] = ()) -> Self:
        """After a forced change of the space, a trial may lack a setting that others have."""
        earlier = (dotted for trial in trials for dotted in trial.values)
        return cls(objective, list(dict.fromkeys([*space, *earlier])), trials)

    def table(self, width: int, most: int | None = None) -> Table:
        """With `most`, only so many trials, running ones first. A narrow table omits the costs."""
        shown = self.ordered()
        if most:
            shown = sorted(shown, key=lambda trial: trial.status != "running")[:most]
        columns = self.columns(shown)
        if width < sum(map(_width, columns)):
            columns = [column for column in columns if column.head not in _COSTS]
        ends = [column.head.rpartition(".")[2] for column in columns if column.is_setting]
        table = Table(box=None, padding=(0, 1, 0, 0))
        for head, _, is_setting in columns:
            if is_setting:
                name = head.rpartition(".")[2] if len(set(ends)) == len(ends) else head
                table.add_column(Text(name.replace("_", " ")), overflow="fold")
            else:
                table.add_column(Text(head), no_wrap=True)
        for row in zip(*(column.cells for column in columns), strict=True):
            table.add_row(*(Text(printable(cell)) for cell in row))
        return table

    def ordered(self) -> list[Trial]:
        ranked = self.objective.ranked(self.trials)
        return ranked + sorted((t for t in self.trials if t not in ranked), key=lambda t: -t.steps)

    def columns(self, shown: list[Trial]) -> list[Column]:
        """A baseline that all trials share is the last row. Different ones are a column."""
        metric, values = self.objective.metric, [shown_values(trial) for trial in shown]
        columns = [Column("trial", [trial.name for trial in shown])]
        for dotted in self.searched:
            columns.append(Column(dotted, [short(own.get(dotted, "")) for own in values], True))
        for dotted in self.differing_auto():
            cells = [short(_auto(trial, dotted)) for trial in shown]
            columns.append(Column(f"{dotted} (auto)", cells, True))
        baselines = {_figure(t.details.baseline) for t in self.trials if t.details.baseline}
        if len(baselines) > 1:
            cells = [_figure(trial.details.baseline or NO_READING) for trial in shown]
            columns.append(Column("untrained baseline", cells))
        columns += [
            Column(metric, [_figure(trial.last) for trial in shown]),
            Column("KL", ["" if t.last.kl is None else f"{t.last.kl:z.2f}" for t in shown]),
            Column("trained", [f"{trial.trainable or 0:,}" for trial in shown]),
            Column("steps", [str(trial.steps) for trial in shown]),
            Column("s", [f"{trial.seconds:.0f}" for trial in shown]),
            Column("status", [self.status(trial) for trial in shown]),
        ]
        if len(baselines) == 1:
            row = {"trial": "baseline", metric: min(baselines), "steps": "0", "status": "untrained"}
            for column in columns:
                column.cells.append(row.get(column.head, ""))
        return columns

    def differing_auto(self) -> list[str]:
        """The settings that some trial left at `auto`, and that are not alike in all trials."""
        known = [trial.details.auto for trial in self.trials if trial.details.auto]
        chosen = dict.fromkeys(key for auto in known for key in auto if auto[key] != "auto")
        return [key for key in chosen if any(auto.get(key) != known[0].get(key) for auto in known)]

    def spreadsheet(self) -> str:
        """One row for each trial, and no other. New columns go last, for readers that count."""
        text, auto = io.StringIO(), self.differing_auto()
        rows = csv.writer(text)
        figures = self.objective.metric, "stderr", "kl", "trainable_parameters", "steps", "seconds"
        heads = ["trial", "status", *self.searched, *figures, "cause"]
        rows.writerow(_cells([*heads, "baseline", "baseline_stderr", *(f"auto:{k}" for k in auto)]))
        for trial in self.trials:
            values, baseline = shown_values(trial), trial.details.baseline or NO_READING
            cells: list[Any] = [trial.name, self.status(trial)]
            cells += (_spelt(values.get(dotted, "")) for dotted in self.searched)
            cells += [*trial.last[1:], trial.trainable, trial.steps, round(trial.seconds, 1)]
            cells += [trial.cause, baseline.value, baseline.stderr]
            rows.writerow(_cells([*cells, *(_spelt(_auto(trial, dotted)) for dotted in auto)]))
        return text.getvalue()

    def status(self, trial: Trial) -> str:
        over = trial.status in ("finished", "stopped") and self.objective.over_max_kl(trial.last)
        return "over max_kl" if over else trial.status

    def outcome(self, trial: Trial) -> str:
        if trial.status == "failed":
            return f"failed: {trial.cause}"
        kl = "" if trial.last.kl is None else f", KL {trial.last.kl:z.2f}"
        result = f"{self.objective.metric} {_figure(trial.last)}{kl}"
        return f"{self.status(trial)} at step {trial.steps}: {result}"

    def verdict(self) -> list[str]:
        """Lines that name the best trial, which must exist, and say what is left in doubt."""
        metric, (best, *others) = self.objective.metric, self.objective.ranked(self.trials)
        lines = [f"The best is trial {best.name}: {metric} {_figure(best.last)}"]
        lines.append(f"  with {settings_of(best)}")
        last, sign, baseline = (
            TrialReading(best, best.last),
            self.objective.sign,
            best.details.baseline,
        )
        chances = {
            other.name: p_value(last, TrialReading(other, other.last), sign) for other in others
        }
        known = {name: p for name, p in chances.items() if p is not None}
        # Any of the trials could have come first by luck, so they share the level (Bonferroni).
        shared = _LEVEL / sum(bool(trial.readings) for trial in self.trials)
        if len(known) < len(chances):
            lines.append(f"{metric} has no standard error, so its lead may be chance")
        elif any(p >= _LEVEL / 2 for p in known.values()):
            # Passing a two-sided test against every other trial holds the level for any number.
            tied = ", ".join(name for name, p in known.items() if p >= shared)
            lines.append(f"No sole winner. Within noise of it, and perhaps as good: {tied}")
        if baseline and (p_value(last, TrialReading(best, baseline), sign) or 0) >= shared:
            lines.append(f"It is not clearly better than the untrained model: {_figure(baseline)}")
        return lines + self._confounding()

    def _confounding(self) -> list[str]:
        """A stopped trial counts too, since it shows that its settings were behind."""
        ended = [trial for trial in self.trials if trial.status in ("finished", "stopped")]
        columns = {key: [trial.values.get(key) for trial in ended] for key in self.searched}
        return [
            f"These trials cannot tell apart the effects of {', '.join(others)} and {last}, "
            "which changed together"
            for *others, last in confounded(columns)
        ]


def shown_values(trial: Trial) -> dict[str, Any]:
    return {dotted: redacted(dotted, value) for dotted, value in trial.values.items()}


def settings_of(trial: Trial) -> str:
    return " ".join(f"{dotted}={short(value)}" for dotted, value in shown_values(trial).items())


def _auto(trial: Trial, dotted: str) -> Any:
    return redacted(dotted, trial.details.auto.get(dotted, ""))


def _width(column: Column) -> int:
    return _SETTING_WIDTH if column.is_setting else 1 + max(map(len, [column.head, *column.cells]))


def _figure(reading: Reading) -> str:
    _, value, error, _ = reading
    return ("" if value is None else f"{value:z.3f}") + ("" if error is None else f" ± {error:.3f}")


def short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(_spelt(value))


def _spelt(value: Any) -> Any:
    return value if type(value) in (str, int, float) else json.dumps(value, ensure_ascii=False)


def _cells(values: Iterable[Any]) -> list[Any]:
    """Escape text that a spreadsheet would run as a formula."""
    return [f"'{v}" if isinstance(v, str) and v.startswith(_FORMULA_STARTS) else v for v in values]
