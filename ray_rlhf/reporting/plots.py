"""A report's plots, as Plotly's JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ray_rlhf.config.env import ENV_REWARD
from ray_rlhf.reporting.history import TRUNCATED, History

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_CURVES = (  # a title, the metric on the x axis, and those on the y axis
    ("Reward", "step", ("reward/mean", "eval/reward")),
    ("KL from the reference", "step", ("kl/mean", "eval/kl")),
    ("Reverse KL from the teacher, for a token", "step", ("teacher_kl", "eval/teacher_kl")),
    ("Reward against KL", "kl/mean", ("reward/mean",)),
    ("Response length", "step", ("response/length", "eval/length")),
    (
        "Losses",
        "step",
        ("loss", "eval/loss", "loss/policy", "loss/value", "loss/kl", "loss/q", "loss/lm"),
    ),
    ("Accuracy", "step", ("accuracy", "eval/accuracy", "eval/pass@1", "eval/pass@k")),
    ("Entropy", "step", ("policy/entropy", "policy/exact_entropy")),
    (
        "Episodes",
        "step",
        (
            "episode/turns",
            "episode/sequences",
            "episode/tool_calls",
            "episode/errors",
            "episode/failed",
        ),
    ),
    ("Gradient norm, before clipping", "step", ("grad_norm",)),
    ("Clip fraction", "step", ("policy/clip_fraction",)),
    ("Truncation: the share of responses cut off", "step", (TRUNCATED,)),
    ("Share of groups with equal rewards", "step", ("groups/equal",)),
    (
        "Throughput, in tokens a second",
        "step",
        ("rollout/tokens_per_second", "learn/tokens_per_second"),
    ),
    ("Seconds by phase", "step", ("time/step", "time/rollout", "time/reward", "time/learn")),
)
_MOST_NAMED = 12  # curves in a legend


@dataclass
class Plot:
    title: str
    axis: dict[str, Any]
    traces: list[dict[str, Any]] = field(default_factory=list)

    @property
    def figure(self) -> dict[str, Any]:
        style = {
            "xaxis": self.axis | {"automargin": True},
            "yaxis": {"automargin": True},
            "margin": {"t": 10, "r": 10, "b": 40, "l": 40},
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
            "showlegend": len(self.traces) <= _MOST_NAMED,
            "hoverlabel": {"namelength": -1},
        }
        return {"data": self.traces, "layout": style}


def run_plots(runs: list[History]) -> Iterator[Plot]:
    """With one run, each metric has a colour. With several, each run does, and a metric a dash."""
    each = dict.fromkeys(name for run in runs for name in _several_rewards(run))
    for title, x, names in (*_CURVES, ("Each reward", "step", each)):
        plot = Plot(title, {"title": {"text": x}})
        for number, run in enumerate(runs):
            curves = {name: xy for name in _in_each_set(run, names) if (xy := run.curve(x, name))}
            for kind, (name, (xs, ys)) in enumerate(curves.items()):
                colour = COLOURS[(number if runs[1:] else kind) % len(COLOURS)]
                line = "lines+markers" if name.startswith("eval/") or len(xs) == 1 else "lines"
                plot.traces.append(
                    {
                        "x": xs,
                        "y": ys,
                        "name": escape_label(f"{run.name}: {name}" if runs[1:] else name),
                        "mode": line if x == "step" else "markers",
                        "line": {"color": colour, "dash": _DASHES[kind % 6 if runs[1:] else 0]},
                    }
                )
        if plot.traces:
            yield plot


def _in_each_set(run: History, names: Iterable[str]) -> Iterator[str]:
    """Each metric, and a held-out one also for each of `data.eval_sets`."""
    for name in names:
        yield name
        if name.startswith("eval/"):
            sets = run.config.data.eval_sets
            yield from (name.replace("/", f"/{eval_set}/", 1) for eval_set in sets)


def _several_rewards(run: History) -> list[str]:
    names = [
        f"{'eval' if reward.eval_only else 'reward'}/{reward.id}" for reward in run.config.rewards
    ]
    if run.curve("step", f"reward/{ENV_REWARD}"):
        names.append(f"reward/{ENV_REWARD}")
    return names if names[1:] else []


def escape_label(text: str) -> str:
    """Plotly renders some HTML in its labels, so escape it."""
    return escape(text, quote=False)
