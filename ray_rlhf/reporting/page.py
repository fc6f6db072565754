"""The report: one HTML page that needs no other file and no network."""

import json
from collections.abc import Container
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any

from ray_rlhf.config.secrets import redacted, redacted_settings
from ray_rlhf.core.records import LoggedSample
from ray_rlhf.reporting.history import History
from ray_rlhf.reporting.plots import Plot, run_plots
from ray_rlhf.reporting.run_warnings import RunWarning
from ray_rlhf.text.replies import turn_text


def page(title: str, runs: list[History], sweeps: dict[str, tuple[Any, list[Plot]]]) -> bytes:
    """`sweeps` has each sweep's leaderboard and plots, by name."""
    template = _template()
    return template.render(
        title=title,
        runs=runs,
        sweeps=sweeps,
        warnings=_warnings(runs, sweeps),
        plots=list(run_plots(runs)),
        replies_start=_replies_start,
        turn_text=turn_text,
        redacted=redacted,
        settings=_settings(runs),
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
    ).encode(errors="backslashreplace")


@cache
def _template() -> Any:
    import jinja2

    text = files(__package__).joinpath("page.html").read_text("utf-8")
    return jinja2.Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True)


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


def _settings(runs: list[History]) -> dict[str, list[str]]:
    """Each setting's value in each run, or one value if they agree. Differences come first."""
    own = [redacted_settings(run.config) for run in runs]
    rows: dict[str, Any] = {}
    for key in dict.fromkeys(key for settings in own for key in settings):
        values = [
            json.dumps(settings[key], ensure_ascii=False) if key in settings else ""
            for settings in own
        ]
        rows[key] = values if len(set(values)) > 1 else values[:1]
    return dict(sorted(rows.items(), key=lambda row: len(row[1]) == 1))
