"""A report's plots, as Plotly's JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ray_rlhf.config.identity import flat
from ray_rlhf.reporting.history import History
from ray_rlhf.reporting.standings import Standings, settings_of, short

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_CURVES = (  # a title, the metric along the bottom, and those drawn against it
    ("Reward", "step", ("reward/mean", "eval/reward")),
    ("KL from the reference", "step", ("kl/mean", "eval/kl")),
    ("Reward against KL", "kl/mean", ("reward/mean",)),
    ("Response length", "step", ("response/length", "eval/length")),
    (
        "Losses",
        "step",
        ("loss", "eval/loss", "loss/policy", "loss/value", "loss/kl", "loss/q", "loss/lm"),
    ),
    ("Accuracy", "step", ("accuracy", "eval/accuracy")),
    ("Entropy", "step", ("policy/entropy",)),
    ("Seconds by phase", "step", ("time/step", "time/rollout", "time/reward", "time/learn")),
)
_ALWAYS = ("lora.rank", "lora.alpha", "model.num_layers_unfrozen")
_MOST_NAMED = 12  # curves in a legend


@dataclass
class Plot:
    title: str
    axis: dict[str, Any]
    traces: list[dict[str, Any]] = field(default_factory=list)

    @property
    def figure(self) -> dict[str, Any]:
        layout = {
            "xaxis": self.axis | {"automargin": True},
            "yaxis": {"automargin": True},
            "margin": {"t": 10, "r": 10, "b": 40, "l": 40},
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
            "showlegend": len(self.traces) <= _MOST_NAMED,
            "hoverlabel": {"namelength": -1},
        }
        return {"data": self.traces, "layout": layout}


def run_plots(runs: list[History]) -> Iterator[Plot]:
    """One run's metrics differ by colour. Several runs do, and their metrics by the line's dash."""
    rewards = [r for run in runs if run.config.rewards[1:] for r in run.config.rewards]
    each = dict.fromkeys(f"{'eval' if r.eval_only else 'reward'}/{r.id}" for r in rewards)
    for title, x, names in (*_CURVES, ("Each reward", "step", each)):
        plot = Plot(title, {"title": {"text": x}})
        for number, run in enumerate(runs):
            curves = {name: curve for name in names if (curve := run.curve(x, name))}
            for kind, (name, (xs, ys)) in enumerate(curves.items()):
                colour = _COLOURS[(number if runs[1:] else kind) % len(_COLOURS)]
                dotted = name.startswith("eval/") or len(xs) == 1
                plot.traces.append(
                    {
                        "x": xs,
                        "y": ys,
                        "name": _plain(f"{run.name}: {name}" if runs[1:] else name),
                        "mode": "markers" if x != "step" else "lines" + "+markers" * dotted,
                        "line": {"color": colour, "dash": _DASHES[kind % 6 if runs[1:] else 0]},
                    }
                )
        if plot.traces:
            yield plot


def sweep_plots(name: str, standings: Standings, runs: list[History]) -> Iterator[Plot]:
    """A trial is a point, at its last reading."""
    settings = {run.name: flat(run.config.model_dump(mode="json")) for run in runs}
    trials = [trial for trial in standings.trials if trial.last.value is not None]
    own = [settings.get(f"{name}/{trial.name}", {}) | trial.values for trial in trials]
    keys = *_ALWAYS, *standings.searched
    axes: dict[str, list[Any]] = {key: [one.get(key) for one in own] for key in keys}
    axes["trainable parameters"] = [trial.trainable for trial in trials]
    axes["seconds of training"] = [trial.seconds for trial in trials]
    for key, xs in axes.items() if trials else ():
        axis: dict[str, Any] = {"title": {"text": _plain(key)}}
        numbers = all(type(x) in (int, float) for x in xs)
        if key in _ALWAYS or not numbers:
            ordered = sorted(xs, key=lambda x: (x == -1, x)) if numbers else xs
            labels = {
                repr(x): "all" if (key, x) == (_ALWAYS[2], -1) else _plain(short(x))
                for x in ordered
            }
            axis |= {"type": "category", "categoryarray": list(labels.values())}
            xs = [labels[repr(x)] for x in xs]
        elif min(xs) > 0 and max(xs) > 10 * min(xs):
            axis["type"] = "log"
        plot = Plot(f"{standings.goal.metric} against {key}", axis)
        for colour, status in zip(_COLOURS, sorted({*map(standings.status, trials)}), strict=False):
            rows = [at for at, trial in enumerate(trials) if standings.status(trial) == status]
            plot.traces.append(
                {
                    "x": [xs[at] for at in rows],
                    "y": [trials[at].last.value for at in rows],
                    "error_y": {"array": [trials[at].last.stderr or 0 for at in rows]},
                    "text": [
                        _plain(f"{trials[at].name}: {settings_of(trials[at])}") for at in rows
                    ],
                    "name": status,
                    "mode": "markers",
                    "marker": {"color": colour, "size": 9},
                }
            )
        yield plot


def _plain(text: str) -> str:
    """Plotly obeys some HTML in its labels."""
    return escape(text, quote=False)
