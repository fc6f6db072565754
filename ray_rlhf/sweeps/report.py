"""A report on folders that may be sweeps, which get a leaderboard and plots beside their runs."""

from collections.abc import Iterator
from typing import Any

from ray_rlhf.config.secrets import redacted_settings
from ray_rlhf.core.errors import InputError
from ray_rlhf.reporting.history import History, local_records, read_histories
from ray_rlhf.reporting.page import page
from ray_rlhf.reporting.plots import COLOURS, Plot, escape_label
from ray_rlhf.sweeps.folder import RECORDS, SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard, settings_of, short, shown_values

_ALWAYS = ("lora.rank", "lora.alpha", "model.num_layers_unfrozen")


def render_report(uris: dict[str, str]) -> bytes:
    """`uris` has each folder's path or URI, by the name to show for it."""
    runs, sweeps = [], {}
    for name, uri in uris.items():
        with local_records(uri, RECORDS) as path:
            own = read_histories(name, path)
            if (path / RECORDS).is_file():
                objective, trials = SweepFolder(str(path)).results()
                board = Leaderboard(objective, list(trials[0].values) if trials else [], trials)
                sweeps[name] = board, list(sweep_plots(name, board, own))
            elif not own:
                raise InputError(f"there is no run, pipeline or sweep at {name}")
        runs += own
    return page(", ".join(uris), runs, sweeps)


def sweep_plots(name: str, leaderboard: Leaderboard, runs: list[History]) -> Iterator[Plot]:
    """Each trial is a point, at its last evaluation."""
    settings = {run.name: redacted_settings(run.config) for run in runs}
    trials = [trial for trial in leaderboard.trials if trial.last.value is not None]
    own = [settings.get(f"{name}/{trial.name}", {}) | shown_values(trial) for trial in trials]
    keys = *_ALWAYS, *leaderboard.searched
    axes: dict[str, list[Any]] = {key: [one.get(key) for one in own] for key in keys}
    axes["trainable parameters"] = [trial.trainable for trial in trials]
    axes["seconds of training"] = [trial.seconds for trial in trials]
    for key, xs in axes.items() if trials else ():
        axis: dict[str, Any] = {"title": {"text": escape_label(key)}}
        numbers = all(type(x) in (int, float) for x in xs)
        if key in _ALWAYS or not numbers:
            ordered = sorted(xs, key=lambda x: (x == -1, x)) if numbers else xs
            labels = {
                repr(x): "all" if (key, x) == (_ALWAYS[2], -1) else escape_label(short(x))
                for x in ordered
            }
            axis |= {"type": "category", "categoryarray": list(labels.values())}
            xs = [labels[repr(x)] for x in xs]
        elif min(xs) > 0 and max(xs) > 10 * min(xs):
            axis["type"] = "log"
        plot = Plot(f"{leaderboard.objective.metric} against {key}", axis)
        for colour, status in zip(
            COLOURS, sorted({*map(leaderboard.status, trials)}), strict=False
        ):
            rows = [at for at, trial in enumerate(trials) if leaderboard.status(trial) == status]
            plot.traces.append(
                {
                    "x": [xs[at] for at in rows],
                    "y": [trials[at].last.value for at in rows],
                    "error_y": {"array": [trials[at].last.stderr or 0 for at in rows]},
                    "text": [
                        escape_label(f"{trials[at].name}: {settings_of(trials[at])}") for at in rows
                    ],
                    "name": status,
                    "mode": "markers",
                    "marker": {"color": colour, "size": 9},
                }
            )
        yield plot
