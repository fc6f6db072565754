"""A report on folders that may be sweeps, which get a leaderboard and plots beside their runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ray_rlhf.core.errors import InputError
from ray_rlhf.reporting.history import Histories, History, local_records
from ray_rlhf.reporting.live import Render, Status
from ray_rlhf.reporting.page import SweepSection, page
from ray_rlhf.reporting.plots import Key, Plot, escape_label
from ray_rlhf.sweeps.folder import RECORDS, SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard, settings_of, short, shown_values

_ALWAYS = ("lora.rank", "lora.alpha", "model.num_layers_unfrozen")
_MARKERS = {  # by status; colours are kept for telling trials apart
    "finished": "●",
    "running": "○",
    "stopped": "□",
}
_SYMBOLS = {"●": "circle", "○": "circle-open", "□": "square-open", "✕": "x-thin-open"}
_FEW_VALUES = 4  # a setting with no more is plotted as categories
_INK = "#33475b"
_BARS = {"color": "#aab3bc", "thickness": 1, "width": 0}


def render_report(uris: dict[str, str], status: Status | None = None) -> bytes:
    """`uris` has each folder's path or URI, by the name to show for it."""
    runs, sweeps = [], {}
    for name, uri in uris.items():
        with local_records(uri, RECORDS) as path:
            own = Histories().read(name, path)
            if (path / RECORDS).is_file():
                objective, trials = SweepFolder(str(path)).results()
                sweeps[name] = _section(name, Leaderboard.of(objective, trials), own)
            elif not own:
                raise InputError(f"there is no run, pipeline or sweep at {name}")
        runs += own
    return page(", ".join(uris), runs, sweeps, status)


def live_report(folder: SweepFolder, leaderboard: Callable[[], Leaderboard]) -> Render:
    """For the sweep's own driver. `leaderboard` gives a copy that no trial goes on changing."""
    histories, name = Histories(), folder.name

    def render(status: Status) -> bytes:
        with local_records(folder.uri) as path:
            runs = histories.read(name, path) if (path / "trials").is_dir() else []
        return page(name, runs, {name: _section(name, leaderboard(), runs)}, status)

    return render


def _section(name: str, leaderboard: Leaderboard, runs: list[History]) -> SweepSection:
    ordered = leaderboard.ordered()
    ordered[1:] = sorted(ordered[1:], key=lambda trial: trial.status != "running")
    trials = {f"{name}/{trial.name}": shown_values(trial) for trial in ordered}
    return SweepSection(leaderboard, list(sweep_plots(name, leaderboard, runs)), trials)


def sweep_plots(name: str, leaderboard: Leaderboard, runs: list[History]) -> Iterator[Plot]:
    """Each trial is a point, at its last evaluation."""
    settings = {run.name: run.settings for run in runs}
    trials = [trial for trial in leaderboard.trials if trial.last.value is not None]
    own = [settings.get(f"{name}/{trial.name}", {}) | shown_values(trial) for trial in trials]
    keys = *_ALWAYS, *leaderboard.searched
    axes: dict[str, list[Any]] = {key: [one.get(key) for one in own] for key in keys}
    axes["trainable parameters"] = [trial.trainable for trial in trials]
    axes["seconds of training"] = [trial.seconds for trial in trials]
    for key, xs in axes.items():
        if len(set(map(repr, xs))) < 2:  # a single column of points says nothing
            continue
        axis: dict[str, Any] = {"title": {"text": escape_label(key), "standoff": 4}}
        numbers = all(type(x) in (int, float) for x in xs)
        if key in _ALWAYS or not numbers or (key in keys and len(set(xs)) <= _FEW_VALUES):
            ordered = sorted(xs, key=lambda x: (x == -1, x)) if numbers else xs
            labels = {
                repr(x): "all" if (key, x) == (_ALWAYS[2], -1) else escape_label(short(x))
                for x in ordered
            }
            axis |= {"tickvals": list(range(len(labels))), "ticktext": list(labels.values())}
            axis |= {"range": [-0.5, len(labels) - 0.5], "showgrid": False}
            xs = _side_by_side([list(labels).index(repr(x)) for x in xs])
        elif min(xs) > 0 and max(xs) > 10 * min(xs):
            axis |= {"type": "log", "dtick": "D2" if max(xs) < 100 * min(xs) else 1}
            axis["tickformat"] = "~g"
        plot = Plot(f"{leaderboard.objective.metric} against {key}", axis)
        for status in (statuses := sorted({*map(leaderboard.status, trials)})):
            marker = _MARKERS.get(status, "✕")
            if statuses != ["finished"]:
                plot.legend.append(Key(f"{marker} {status}", ""))
            rows = [at for at, trial in enumerate(trials) if leaderboard.status(trial) == status]
            plot.traces.append(
                {
                    "x": [xs[at] for at in rows],
                    "y": [trials[at].last.value for at in rows],
                    "error_y": {"array": [trials[at].last.stderr or 0 for at in rows]} | _BARS,
                    "text": [
                        escape_label(f"{trials[at].name}: {settings_of(trials[at])}") for at in rows
                    ],
                    "name": status,
                    "hoverinfo": "y+text+name",
                    "mode": "markers",
                    "marker": {"color": _INK, "size": 8, "symbol": _SYMBOLS[marker]},
                }
            )
        yield plot


def _side_by_side(places: list[int]) -> list[float]:
    """Points of the same category are moved apart, so that none hides another."""
    counts = Counter(places)
    gap = min(0.1, 0.6 / max(counts.values()))
    return [
        round(place + gap * (places[:at].count(place) - (counts[place] - 1) / 2), 4)
        for at, place in enumerate(places)
    ]
