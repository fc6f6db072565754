"""What the terminal shows of a run: a progress bar, evaluations, and samples before and after."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from ray_rlhf.core.records import LoggedSample, Metrics, StepResult
from ray_rlhf.core.redaction import scrub
from ray_rlhf.reporting.terminal import Terminal, printable

_SHOWN, _CHARACTERS = 6, 240


@contextmanager
def progress_display(
    terminal: Terminal, steps: int, judges: list[str], sets: Iterable[str] = ()
) -> Iterator[Callable[[StepResult], None]]:
    """Yields a listener for each step. Outside a terminal, a line for each step replaces the bar.

    `judges` are the ids of the `eval_only` rewards, which are shown separately, and `sets` the
    names in `data.eval_sets`.
    """
    live = terminal.console.is_terminal
    columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
    compared: list[list[LoggedSample]] = []  # the samples of step 0 and of the latest evaluation
    began, count, shown = math.nan, 0, 0

    def on_step(result: StepResult) -> None:
        nonlocal began, count, shown
        step, metrics = result.step, result.metrics
        if step and step != shown:  # a stopped run sends its last step again, evaluated
            shown = step
            began, count = began if count else monotonic() - metrics["time/step"], count + 1
            status = _status(step, steps, metrics, (monotonic() - began) / count)
            bar.update(task, completed=step, description=status)
            if not live or step == steps:
                terminal.say(status)
        elif not step:
            bar.update(task, description="the first step")
        for name, prefix in {"held out": "eval/", **{n: f"eval/{n}/" for n in sets}}.items():
            if figures := evaluation(metrics, judges, prefix):
                terminal.say(f"{name} at step {step}: {figures}")
        samples = [sample for sample in result.eval_samples if not sample.worst]
        if samples and (compared or not step):  # a resumed run has no "before"
            compared[1:] = [samples]

    with Progress(*columns, console=terminal.console, disable=not live, transient=True) as bar:
        task = bar.add_task("loading the models", total=steps)
        yield on_step
    if len(compared) == 2:
        terminal.console.print(_comparison(*compared))


def evaluation(metrics: Metrics, judges: Iterable[str], prefix: str = "eval/") -> str:
    errors = {name: f"{prefix}{name}_stderr" for name in ("accuracy", "pass@k", "teacher_kl")}
    errors["reward"] = f"{prefix}stderr"
    figures = []
    for name in ("loss", "accuracy", "reward", "pass@k", "teacher_kl", *judges):
        if not math.isnan(value := metrics.get(prefix + name, math.nan)):
            error = metrics.get(errors.get(name, ""), math.nan)
            spread = "" if math.isnan(error) else f" ± {error:.3f}"
            figures.append(f"{name} {value:.3f}{spread}")
    if (kl := metrics.get(f"{prefix}kl")) is not None:
        figures.append(f"KL {kl:z.2f}")
    return "  ".join(figures)


def sample_lines(result: StepResult, count: int) -> Iterator[str]:
    """Some of the step's samples, or else of its evaluation's. An offline step samples none."""
    held_out = [sample for sample in result.eval_samples if not sample.worst]
    for sample in (result.samples or held_out)[:count]:
        kind = "sample" if result.samples else "held-out sample"
        reward = "" if sample.reward is None else f", reward {sample.reward:z.3g}"
        prompt = _one_line(sample.prompt)
        prompt = prompt if len(prompt) <= _CHARACTERS else f"…{prompt[1 - _CHARACTERS :]}"
        response = _cut(_one_line(sample.response), 4 * _CHARACTERS)
        yield printable(f"{kind} at step {result.step}{reward}\n  > {prompt}\n  < {response}")


def _status(step: int, steps: int, metrics: Metrics, seconds_a_step: float) -> str:
    left = timedelta(seconds=round((steps - step) * seconds_a_step))
    if "kl/mean" in metrics:
        shown = {"reward/mean": "reward", "teacher_kl": "teacher_kl"}
        figures = "  ".join(f"{n} {metrics[key]:.3f}" for key, n in shown.items() if key in metrics)
        figures += "" if math.isnan(kl := metrics["kl/mean"]) else f"  KL {kl:z.2f}"
    else:
        figures = "  ".join(f"{n} {metrics[n]:.3f}" for n in ("loss", "accuracy") if n in metrics)
    status = f"step {step}/{steps}  {figures}  {left} left"
    if missing := metrics.get("reward/missing"):
        status += f"  ({missing} samples had no reward)"
    if skipped := metrics["updates/skipped"]:
        status += f"  ({skipped} updates were not finite, and were skipped)"
    return status


def _comparison(before: list[LoggedSample], after: list[LoggedSample]) -> Table:
    table = Table("prompt", "before", "reward", "after", "reward", show_lines=True)
    for pair in zip(before[:_SHOWN], after, strict=False):
        cells = [pair[0].prompt]
        for sample in pair:
            cells += [sample.response, "" if sample.reward is None else f"{sample.reward:.2f}"]
        table.add_row(*map(_cell, cells))
    return table


def _cell(text: str) -> Text:
    """A table cell: the text on one line, cut to a readable length."""
    return Text(printable(_cut(_one_line(text), _CHARACTERS)))


def _one_line(text: str) -> str:
    return " ".join(scrub(text).split())  # a secret that has been cut would not be found


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
