"""The report: one HTML page that needs no other file and no network."""

import json
from collections.abc import Container
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any, NamedTuple

from ray_rlhf.config.secrets import redacted
from ray_rlhf.core.records import LoggedSample
from ray_rlhf.reporting.comparing import answers_by_prompt, lines_of
from ray_rlhf.reporting.history import History
from ray_rlhf.reporting.live import Status
from ray_rlhf.reporting.plots import GREY, Plot, own_plots, run_plots
from ray_rlhf.reporting.run_warnings import RunWarning
from ray_rlhf.text.replies import turn_text

_PLOTLY = b"<script data-plotly></script>"


class SweepSection(NamedTuple):
    leaderboard: Any
    plots: list[Plot]
    trials: dict[str, dict[str, Any]]  # each one's searched settings, by run name, in order


def page(
    title: str, runs: list[History], sweeps: dict[str, SweepSection], status: Status | None = None
) -> bytes:
    """A page with no `status` says nothing of whether its runs live, and never reloads."""
    lines = lines_of(runs, [sweep.trials for sweep in sweeps.values()])
    text = _template().render(
        title=title,
        status=status,
        status_json=status and json.dumps(status._asdict()),
        lines=lines,
        coloured=[line for line in lines if line.colour != GREY],
        line_of={line.run.name: line for line in lines},
        sweeps=sweeps,
        trials={name for sweep in sweeps.values() for name in sweep.trials},
        warnings=_warnings(runs, sweeps),
        plots=list(run_plots(lines)),
        own_plots=list(own_plots(lines)),
        answers=answers_by_prompt,
        replies_start=_replies_start,
        turn_text=turn_text,
        redacted=redacted,
        cell_text=_cell_text,
        settings=_settings([line.run for line in lines]),
    )
    return text.encode(errors="backslashreplace").replace(_PLOTLY, _plotly())


@cache
def _plotly() -> bytes:
    script = files("plotly").joinpath("package_data/plotly.min.js").read_bytes()
    return b"<script>%s</script>" % script


@cache
def _template() -> Any:
    import jinja2

    loader = jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8"))
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template("page.html")


def _warnings(runs: list[History], sweeps: Container[str]) -> list[tuple[RunWarning, list[str]]]:
    """Each warning, and the runs that have it. A sweep's trials share one of each kind."""
    found: dict[tuple[str, str], tuple[RunWarning, list[str]]] = {}
    for run in runs:
        parent = run.name.rpartition("/")[0]
        for warning in run.warnings:
            key = parent if parent in sweeps else run.name, warning.kind
            found.setdefault(key, (warning, []))[1].append(run.name)
    return list(found.values())


def _replies_start(sample: LoggedSample) -> int:
    """How many of an episode's messages are its prompt's."""
    lengths = accumulate(len(message["content"]) + 1 for message in sample.messages or ())
    return sum(length <= len(sample.prompt) + 1 for length in lengths)


def _cell_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(runs: list[History]) -> dict[str, list[str]]:
    """Each setting's value in each run, or one value if they agree."""
    own = [run.settings for run in runs]
    rows: dict[str, Any] = {}
    for key in dict.fromkeys(key for settings in own for key in settings):
        values = [
            json.dumps(settings[key], ensure_ascii=False) if key in settings else ""
            for settings in own
        ]
        rows[key] = values if len(set(values)) > 1 else values[:1]
    return rows
