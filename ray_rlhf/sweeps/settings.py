"""A sweep's settings, and those of each of its trials."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, ValidationError, field_validator, model_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Settings, Text, suggest
from ray_rlhf.config.fields import (
    is_under,
)
from ray_rlhf.config.loading import explain, find_file, load_config, read_raw
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.paths import anchor_paths, expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import ALTERNATIVES, Raw, read_override, read_yaml, set_value
from ray_rlhf.config.workers import RolloutSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.sweeps.space import Range

_DEFAULT_TRIALS = 12


class SweepSettings(Settings):
    base: Text | dict[str, Any] | InstanceOf[Config]
    """A config's file, a recipe, or the settings themselves."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Overrides for the base config, dotted or nested."""
    output_dir: Text = "runs/sweep"
    """The sweep's folder, or a URI. A sweep file defaults to `runs/<its name>`."""
    metric: Text = "auto"
    """The metric to rank by. auto: `eval/reward`, or without rewards `eval/loss` or
    `eval/teacher_kl`. Others include `eval/<id>`, `eval/accuracy`, `eval/pass@k` and
    `eval/<set>/reward`; an unknown name gets the list."""
    mode: Literal["auto", "max", "min"] = "auto"
    """Whether to maximise or minimise the metric. auto: by the same
    [rule](results.md#the-best-step) as `train.keep_best`."""
    trials: Count | None = None
    """The number of trials. null: 12. A grid runs all its points."""
    search: Literal["optuna", "random", "grid"] = "optuna"
    """The search algorithm. Random draws, which include Optuna's first five, are
    [balanced](sweeps.md#the-first-draws). Each algorithm is seeded by `eval.seed`, and never tries
    a point twice."""
    scheduler: Literal["asha", "none"] | None = "asha"
    """The scheduler. ASHA stops weak trials early, but never on a difference within noise."""
    min_steps: Count | Auto = "auto"
    """ASHA's first rung; auto: `eval.every`. It decides at the first evaluation from each rung on,
    so never with `eval.every: 0`."""
    reduction_factor: Annotated[float, Field(gt=1)] = 3
    """With 3, ASHA checks at 1, 3 and 9 times `min_steps`, and keeps the top third. A trial that
    is not clearly behind those is kept too."""
    max_kl: NonNegative | None = None
    """A trial whose `eval/kl` ends above it cannot win. From `min_steps` on, ASHA stops one that is
    above."""
    max_concurrent: Count | Auto = "auto"
    """The most groups of workers, each with a trial or a batch of them. auto: as many as the
    cluster has room for; one on a private Ray without GPUs."""
    batch_trials: Count | Auto = "auto"
    """How many trials [share](sweeps.md#trials-in-one-batch) one group of workers and sample in one
    batch; 1 runs them in turn. auto: as many as its memory holds, up to 8."""
    space: dict[str, Range]
    """Dotted settings, each with a `choice`, or `[low, high]` under `uniform`, `loguniform` or
    `randint`. `randint` leaves `high` out."""

    @field_validator("space")
    @classmethod
    def _may_be_searched(cls, space: dict[str, Range]) -> dict[str, Range]:
        if not space:
            raise ValueError("has no setting left to search")
        for dotted in space:
            if _is_shared(dotted):
                raise ValueError(f"{dotted} has to be the same in all trials")
        return space

    @model_validator(mode="after")
    def _grid_is_finite(self) -> Self:
        for dotted, span in self.space.items():
            if self.search == "grid" and span.values is None:
                raise ValueError(
                    f"space.{dotted}: a grid cannot hold a continuous range; list its values "
                    "under `choice`, or search with optuna or random"
                )
        return self

    @property
    def count(self) -> int:
        """The number of trials. A point is never tried twice, as it would give the same result."""
        return self.to_come([])

    def to_come(self, tried: Sequence[Mapping[str, Any]]) -> int:
        """How many trials follow those with these values."""
        asked = math.inf if self.search == "grid" else self.trials or _DEFAULT_TRIALS
        return max(int(min(self.points - sum(map(self.holds, tried)), asked - len(tried))), 0)

    def holds(self, point: Mapping[str, Any]) -> bool:
        """A sweep that was forced to resume may have trials from another space."""
        spans = self.space
        return point.keys() == spans.keys() and all(spans[key].holds(point[key]) for key in spans)

    @property
    def points(self) -> float:
        """Of the space."""
        return math.prod(span.size for span in self.space.values())


SweepSource = SweepSettings | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    base: Raw
    folder: Path  # relative paths in `space` start here
    inherited: Raw = field(default_factory=dict)  # the stored sweep's values, where `base` has none

    def config(self, values: Mapping[str, Any]) -> Config:
        """A trial's config. It is always evaluated with the base's seed and temperature."""
        raw = read_raw(self.base)
        for dotted, value in (self.inherited | read_raw(values)).items():
            set_value(raw, dotted, value)
        anchor_paths(raw, self.folder)
        config, pins = load_config(raw), []
        if "seed" in values and config.eval.seed is None:
            pins.append(f"eval.seed={self.base.get('seed', 0)}")
        if values.keys() & {"rollout", "rollout.temperature"} and config.eval.temperature == "auto":
            own = (self.base.get("rollout") or {}).get("temperature")
            pins.append(f"eval.temperature={own or RolloutSettings().temperature}")
        return load_config(config, pins) if pins else config


def load_sweep(source: SweepSource, overrides: Iterable[str] = ()) -> Sweep:
    """An override is for the sweep if it has such a key, and otherwise for every trial."""
    raw, folder = _read(source)
    if "space" not in raw and "base" not in raw:
        raise InputError("a sweep has a `base` and a `space`; one run's settings are for `train`")
    for_trials = []
    for dotted, value in map(read_override, overrides):
        section, _, rest = dotted.partition(".")
        if section == "space" and rest and isinstance(raw.setdefault("space", {}), dict):
            raw["space"][rest] = value
        elif section in SweepSettings.model_fields and not rest:
            raw[dotted] = _from(Path.cwd(), value) if dotted == "base" else value
        else:
            if section not in (*Config.model_fields, "settings"):
                known = [*SweepSettings.model_fields, *Config.model_fields]
                raise InputError(f"unknown setting '{dotted}'; {suggest(section, known)}")
            for_trials.append((dotted := dotted.removeprefix("settings."), value))
            if isinstance(raw.get("space"), dict):
                raw["space"] = {k: v for k, v in raw["space"].items() if not _decides(dotted, k)}
    raw = {key: value for key, value in raw.items() if value is not None or key == "scheduler"}
    try:
        settings = SweepSettings.model_validate(raw)
    except ValidationError as error:
        raise InputError(explain(error, raw)) from None

    base = read_raw(_from(folder, settings.base))
    if "stages" in base:
        raise InputError("base: is a pipeline; sweep over the config.yaml of one of its stages")
    for root, changes in (folder, _dotted(settings.settings)), (Path.cwd(), for_trials):
        for dotted, value in changes:
            set_value(base, dotted, value)
        anchor_paths(base, root)
    return Sweep(settings, base, folder)


def _decides(override: str, searched: str) -> bool:
    rival = f"{override.partition('.')[0]}.{ALTERNATIVES.get(override)}"
    return f"{searched}.".startswith(f"{override}.") or searched == rival


def _dotted(settings: Raw, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested settings, so that they are merged into the base's sections."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read(source: SweepSource) -> tuple[Raw, Path]:
    if isinstance(source, SweepSettings | Mapping):
        return read_raw(dict(source)), Path.cwd()
    path = find_file(os.fspath(source))
    return {"output_dir": f"runs/{path.stem}"} | read_yaml(path), path.absolute().parent


def _from(folder: Path, base: Any) -> Any:
    """Make `base` absolute if it is a file's path."""
    if isinstance(base, str) and (Path(base).suffix or (folder / base).is_file()):
        return str(folder / expanded(base))
    return base


def _is_shared(dotted: str) -> bool:
    """The whole of `data` holds the held-out rows too."""
    return dotted == "data" or is_under(dotted, Mark.SAME_IN_ALL_TRIALS)
