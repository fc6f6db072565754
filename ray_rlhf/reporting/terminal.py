"""What a person sees of a run: a progress bar, its evaluations, and samples before and after."""

import math
import re
from collections.abc import Iterable
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from ray_rlhf.records import Example, Metrics, StepResult

_SHOWN = 6


class Terminal:
    def __init__(self, judges: Iterable[str] = ()) -> None:
        """`judges` are the ids of the rewards that count in no sum, and so are shown apart."""
        self.console = Console(markup=False, emoji=False, highlight=False)
        self.judges = list(judges)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.console.print(printable(line), soft_wrap=True)

    def follow(self, results: Iterable[StepResult], steps: int) -> None:
        """Show each result as it arrives. In a log, each step has a line in place of the bar."""
        live = self.console.is_terminal
        columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
        shown: list[list[Example]] = []
        began, count = math.nan, 0
        with Progress(*columns, console=self.console, disable=not live, transient=True) as bar:
            task = bar.add_task("loading the models", total=steps)
            for result in results:
                step, metrics = result.step, result.metrics
                if step:
                    began, count = began if count else monotonic() - metrics["time/step"], count + 1
                    status = _status(step, steps, metrics, (monotonic() - began) / count)
                    bar.update(task, completed=step, description=status)
                    if not live or step == steps:
                        self.say(status)
                else:
                    bar.update(task, description="the first step")
                if any(name.startswith("eval/") for name in metrics):
                    self.say(f"held out at step {step}: {evaluation(metrics, self.judges)}")
                if result.eval_examples and (shown or not step):  # a resumed run has no "before"
                    shown = [*shown[:1], result.eval_examples]
        if len(shown) == 2:
            self.console.print(_comparison(*shown))


def evaluation(metrics: Metrics, judges: Iterable[str]) -> str:
    errors = {"reward": "eval/stderr", "accuracy": "eval/accuracy_stderr"}
    figures = []
    for name in ("loss", "accuracy", "reward", *judges):
        if not math.isnan(value := metrics.get(f"eval/{name}", math.nan)):
            error = metrics.get(errors.get(name, ""), math.nan)
            figures.append(f"{name} {value:.3f}" + f" ± {error:.3f}" * (not math.isnan(error)))
    if "eval/kl" in metrics:
        figures.append(f"KL {metrics['eval/kl']:z.2f}")
    return "  ".join(figures)


def _status(step: int, steps: int, metrics: Metrics, seconds_a_step: float) -> str:
    left = timedelta(seconds=round((steps - step) * seconds_a_step))
    if "reward/mean" in metrics:
        figures = f"reward {metrics['reward/mean']:.3f}"
        figures += "" if math.isnan(kl := metrics["kl/mean"]) else f"  KL {kl:z.2f}"
    else:
        figures = "  ".join(f"{n} {metrics[n]:.3f}" for n in ("loss", "accuracy") if n in metrics)
    status = f"step {step}/{steps}  {figures}  {left} left"
    if missing := metrics.get("reward/missing"):
        status += f"  ({missing} samples had no reward)"
    if skipped := metrics["updates/skipped"]:
        status += f"  ({skipped} updates were not finite, and were skipped)"
    return status


def _comparison(before: list[Example], after: list[Example]) -> Table:
    table = Table("prompt", "before", "reward", "after", "reward", show_lines=True)
    for pair in zip(before[:_SHOWN], after, strict=False):
        cells = [pair[0].prompt]
        for example in pair:
            cells += [example.response, "" if example.reward is None else f"{example.reward:.2f}"]
        table.add_row(*map(_inert, cells))
    return table


def _inert(text: str) -> Text:
    """On one line, and cut to a readable length."""
    text = " ".join(text.split())
    text = text if len(text) <= 240 else f"{text[:239]}…"
    return Text(printable(text))


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelt out, apart from line breaks and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
