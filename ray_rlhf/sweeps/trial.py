"""The record of one trial. `sweep.json` stores these fields under these names."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Reading(NamedTuple):
    """A trial's metric after a step. A figure is None if it is missing or not finite."""

    step: int
    value: float | None
    stderr: float | None
    kl: float | None


NO_READING = Reading(0, None, None, None)


@dataclass
class Details:
    """The rest of a trial's record. It is empty for a trial that an earlier release ran."""

    auto: dict[str, Any] = field(default_factory=dict)  # what each `auto` setting became
    baseline: Reading | None = None  # before training
    scores: dict[int, list[float | None]] = field(default_factory=dict)  # by step, for each prompt
    held_out: str = ""  # a fingerprint of those prompts and of the evaluation's seed
    predates_change: bool = False  # the sweep has since been forced on with other settings


@dataclass
class Trial:
    """One point of the search space, and its results so far."""

    number: int  # from 1
    values: dict[str, Any]  # by the dotted names in the sweep's space
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    readings: list[Reading] = field(default_factory=list)
    stop_at: int | None = None  # the step at which the scheduler stopped it
    steps: int = 0
    trainable: int | None = None  # parameters
    seconds: float = 0.0  # spent in its steps
    cause: str = ""  # of its failure
    details: Details = field(default_factory=Details)  # stored beside the trials, under `details`

    @property
    def name(self) -> str:
        return f"{self.number:03d}"

    @property
    def last(self) -> Reading:
        return self.readings[-1] if self.readings else NO_READING


def any_trained(trials: list[Trial]) -> bool:
    """Whether a sweep has results that a change of its settings would invalidate."""
    return any(trial.status != "failed" and trial.steps for trial in trials)
