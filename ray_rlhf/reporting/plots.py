"""A report's plots, as Plotly's JSON."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from ray_rlhf.config.env import ENV_REWARD
from ray_rlhf.reporting.history import TRUNCATED, History

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31")
GREY = "#c3c8ce"  # of the runs for which no colour is left
_GREY_POINTS = 60
_AXIS = {"automargin": True, "zeroline": False, "ticklabelstandoff": 4}
_MOST_LABELS = 4  # with more runs, only the list above all the plots has their settings
_MOST_OWN = 60  # plots of the user's metrics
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
_UNPLOTTED = re.compile(  # the other built-in metrics, without any `eval/` or `reward/`
    r"(time|rollout|memory|updates|learn|dynamic|episode|response|prompt)/.*|pass@.*|.*stderr"
    r"|policy/(importance|logprob_gap|stale_gap)|kl/coef|learning_rate|loss_scale|tokens"
    r"|std|missing|failed"
)
_PHASES = ("time/rollout", "time/reward", "time/learn")  # several runs compare only `time/step`


class Line(NamedTuple):
    """How a run is drawn."""

    run: History
    label: str
    colour: str


class Key(NamedTuple):
    """An entry of a legend. Legends are HTML below their plots, so they can cover nothing."""

    label: str
    colour: str


@dataclass
class Plot:
    title: str
    axis: dict[str, Any]
    metric: str = ""  # if all its traces show the same one, each of another run
    traces: list[dict[str, Any]] = field(default_factory=list)
    legend: list[Key] = field(default_factory=list)

    @property
    def figure(self) -> dict[str, Any]:
        style = {
            "xaxis": self.axis | _AXIS,
            "yaxis": _AXIS | {"exponentformat": "power"},
            "margin": {"t": 8, "r": 10, "b": 36, "l": 40},
            "showlegend": False,
            "hovermode": "closest",
            "hoverlabel": {"namelength": -1},
        }
        return {"data": self.traces, "layout": style}


def run_plots(lines: list[Line]) -> Iterator[Plot]:
    each = dict.fromkeys(name for line in lines for name in _several_rewards(line.run))
    for title, x, names in (*_CURVES, ("Each reward", "step", each)):
        yield from _plots(title, x, names, lines)


def own_plots(lines: list[Line]) -> Iterator[Plot]:
    """Of what rewards and algorithms log. A metric's held-out values go with it."""
    groups: dict[str, dict[str, None]] = {}
    for line in lines:
        for bare, name in _own_metrics(line.run):
            groups.setdefault(bare, {})[name] = None
    for title, names in list(groups.items())[:_MOST_OWN]:
        yield from _plots(title, "step", names, lines)


def _own_metrics(run: History) -> Iterator[tuple[str, str]]:
    """Each one's name without `eval/` or `reward/`, and with it."""
    plotted = {name for _, _, names in _CURVES for name in names}
    plotted |= {ENV_REWARD, *(str(reward.id) for reward in run.config.rewards)}
    sets = "".join(f"eval/{re.escape(name)}/|" for name in run.config.data.eval_sets)
    rewards = tuple(f"{reward.id}/" for reward in run.config.rewards)
    for name in run.metric_names:
        bare = re.sub(f"^({sets}eval/|reward/)", "", name)
        is_built_in = not plotted.isdisjoint({name, bare, f"eval/{bare}"})
        if bare.startswith(rewards) or not (is_built_in or _UNPLOTTED.fullmatch(bare)):
            yield bare, name


def _plots(title: str, x: str, names: Iterable[str], lines: list[Line]) -> Iterator[Plot]:
    """One run's metrics share a plot. Several runs share a plot for each metric."""
    axis: dict[str, Any] = {"title": {"text": x, "standoff": 4}}
    if x == "step" and max((line.run.last_step for line in lines), default=0) < 6:
        axis["dtick"] = 1
    found = dict.fromkeys(name for line in lines for name in _in_each_set(line.run, names))
    metrics = sorted(found, key=lambda name: not name.startswith("eval/"))  # held-out ones first
    if len(lines) == 1:
        plot = Plot(title, axis)
        for name in metrics:
            key = Key(name, COLOURS[len(plot.traces) % len(COLOURS)])
            if trace := _trace(lines[0].run, x, name, key):
                plot.traces.insert(0, trace)  # the first is drawn on top
                plot.legend.append(key)
        yield from [plot] if plot.traces else []
        return
    for name in (name for name in metrics if name not in _PHASES):
        plot = Plot(title, axis, name)
        for number, (run, label, colour) in enumerate(lines):
            if trace := _trace(run, x, name, Key(label, colour)):
                plot.traces.insert(0, trace | {"meta": number})
                shown = run.name.rpartition("/")[2] if lines[_MOST_LABELS:] else label
                plot.legend += [] if colour == GREY else [Key(shown, colour)]
        yield from [plot] if plot.traces else []


def _trace(run: History, x: str, y: str, key: Key) -> dict[str, Any] | None:
    is_grey = key.colour == GREY
    if not (points := run.curve(x, y, _GREY_POINTS) if is_grey else run.curve(x, y)):
        return None
    xs, ys = points
    is_marked = len(xs) == 1 or (y.startswith("eval/") and len(xs) <= 40 and not is_grey)
    return {
        "x": xs,
        "y": ys,
        "name": escape_label(key.label),
        "mode": "markers" if x != "step" else "lines+markers" if is_marked else "lines",
        "line": {"color": key.colour, "width": 1 if is_grey else 1.75},
        "marker": {"size": 4 if is_grey else 5},
    }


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
