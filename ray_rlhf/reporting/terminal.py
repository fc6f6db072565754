"""What a person sees of a run: a progress bar, its evaluations, and samples before and after."""

import math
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
    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.console.print(line, soft_wrap=True)

    def follow(self, results: Iterable[StepResult], steps: int) -> None:
        """Show each result as it arrives. In a log, each step has a line in place of the bar."""
        live = self.console.is_terminal
        columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
        shown: list[list[Example]] = []
        began = math.nan
        with Progress(*columns, console=self.console, disable=not live, transient=True) as bar:
            task = bar.add_task("loading the models", total=steps)
            for result in results:
                step, metrics = result.step, result.metrics
                if step == 1:
                    began = monotonic() - metrics["time/step"]
                if step:
                    status = _status(step, steps, metrics, (monotonic() - began) / step)
                    bar.update(task, completed=step, description=status)
                    if not live or step == steps:
                        self.say(status)
                else:
                    bar.update(task, description="the first step")
                if "eval/reward" in metrics:
                    self.say(_evaluation(step, metrics))
                if result.eval_examples:
                    shown = [*shown[:1], result.eval_examples]
        if len(shown) == 2:
            self.console.print(_comparison(*shown))


def _status(step: int, steps: int, metrics: Metrics, seconds_a_step: float) -> str:
    left = timedelta(seconds=round((steps - step) * seconds_a_step))
    status = (
        f"step {step}/{steps}  reward {metrics['reward/mean']:.3f}  "
        f"KL {metrics['kl/mean']:z.2f}  {left} left"
    )
    if missing := metrics["reward/missing"]:
        status += f"  ({missing} samples had no reward)"
    if skipped := metrics["updates/skipped"]:
        status += f"  ({skipped} updates were not finite, and were skipped)"
    return status


def _evaluation(step: int, metrics: Metrics) -> str:
    return (
        f"held out at step {step}: reward {metrics['eval/reward']:.3f} "
        f"± {metrics['eval/stderr']:.3f}  KL {metrics['eval/kl']:z.2f}"
    )


def _comparison(before: list[Example], after: list[Example]) -> Table:
    table = Table("prompt", "before", "reward", "after", "reward", show_lines=True)
    for pair in zip(before[:_SHOWN], after, strict=False):
        cells = [pair[0].prompt]
        for example in pair:
            cells += [example.response, "" if example.reward is None else f"{example.reward:.2f}"]
        table.add_row(*map(_inert, cells))
    return table


def _inert(text: str) -> Text:
    """On one line, cut to a readable length, with nothing that a terminal would obey."""
    text = " ".join(text.split())
    text = text if len(text) <= 240 else f"{text[:239]}…"
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))
