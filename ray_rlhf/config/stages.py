"""Loading a pipeline: each stage's own settings are merged over the shared ones."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from ray_rlhf.config.base import suggest
from ray_rlhf.config.fields import (
    STAGE_PREFIX,
    has_mark,
)
from ray_rlhf.config.loading import ConfigSource, load_config, read_raw
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.paths import resolve_output_dir, split_step, strings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import ALTERNATIVES, Raw, apply_override
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import join_path, local_path

# These are replaced whole, and never merged.
_WHOLE = ("data.train", "data.eval", "data.eval_sets", "data.columns")


@dataclass(frozen=True)
class Stage:
    name: str
    config: Config
    needs: dict[
        str, str
    ]  # the earlier stages that it names, and their folders; both with any @step


def load_stages(raw: Raw, overrides: Iterable[str] = ()) -> list[Stage]:
    """An override holds for every stage, or as `stages.<name>.key=value` for one."""
    shared = {key: value for key, value in raw.items() if key != "stages"}
    stages = _merged_stages(shared, raw["stages"])
    for override in overrides:
        if override.startswith("output_dir="):
            apply_override(shared, override)
            continue
        names = list(stages)
        if override.startswith("stages."):
            name = override.split(".")[1].partition("=")[0]
            if name not in stages or not STAGE_PREFIX.match(override):
                raise InputError(f"'{override}' names no stage's setting; {suggest(name, stages)}")
            names, override = [name], STAGE_PREFIX.sub("", override)
        for name in names:
            with in_stage(name):
                apply_override(stages[name], override)

    root = resolve_output_dir(str(shared.get("output_dir") or "runs/run"))
    loaded: list[Stage] = []
    for name, settings in stages.items():
        with in_stage(name):
            folder = join_path(root, name)
            if "output_dir" in settings:
                raise InputError(f"its folder is {folder}; set output_dir for the pipeline")
            needs = _link(settings, root, stages, {stage.name: stage.config for stage in loaded})
            loaded.append(Stage(name, load_config(settings | {"output_dir": folder}), needs))
    return loaded


def load_one(source: ConfigSource, overrides: Iterable[str], stage: str | None) -> Config:
    """A single run's settings, or those of a pipeline's stage: by default, its first."""
    raw = read_raw(source)
    if "stages" not in raw and stage is None:
        return load_config(raw, overrides)
    if "stages" not in raw:
        raise InputError(f"there is no stage '{stage}', as these settings are not a pipeline")
    stages = {one.name: one for one in load_stages(raw, overrides)}
    if stage is not None and stage not in stages:
        raise InputError(f"there is no stage '{stage}'; {suggest(stage, stages)}")
    found = stages[stage or next(iter(stages))]
    model = found.config.model
    for name, folder in found.needs.items():
        begun = any(Path(local_path(split_step(folder)[0])).glob("*"))
        if folder in (model.name, model.adapter) and not begun:
            raise InputError(f"stage {stage} takes its tokenizer from {name}, so train that first")
    return found.config


@contextmanager
def in_stage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {name}: {error}") from None


def _merged_stages(shared: Raw, stages: object) -> dict[str, Raw]:
    if not stages or not isinstance(stages, dict):
        raise InputError("stages: should be `name: settings` lines, in the order to run them")
    for name, own in stages.items():
        if not re.fullmatch(r"\w[\w-]*", str(name)):
            raise InputError(f"stages: '{name}' names a folder, so use letters, digits, _ and -")
        if not isinstance(own, dict):
            raise InputError(f"stages.{name}: should be a group of settings, not {own!r}")
    common = {key: value for key, value in shared.items() if key != "output_dir"}
    return {str(name): deepcopy(_merge(common, own)) for name, own in stages.items()}


def _merge(shared: Raw, own: Raw, prefix: str = "") -> Raw:
    replaced = {
        ALTERNATIVES.get(f"{prefix}{key}") for key, value in own.items() if value is not None
    }
    merged = {key: value for key, value in shared.items() if key not in replaced}
    for key, value in own.items():
        groups = isinstance(value, dict) and isinstance(merged.get(key), dict)
        if groups and f"{prefix}{key}" not in _WHOLE:
            value = _merge(merged[key], value, f"{prefix}{key}.")
        merged[key] = value
    return merged


def _link(settings: Raw, root: str, stages: Raw, earlier: dict[str, Config]) -> dict[str, str]:
    """Wherever a setting names an earlier stage, replace the name with that stage's folder."""
    needs = {}
    for dotted, parent, key in strings(settings):
        name, step = split_step(given := parent[key]) if has_mark(dotted, Mark.RUN) else ("", None)
        if name in stages:
            if name not in earlier:
                raise InputError(
                    f"{dotted} is '{name}', which is not an earlier stage; "
                    "set it only in the stages after that one"
                )
            if dotted.startswith("rewards") and not earlier[name].classifies:
                raise InputError(f"{dotted} is '{name}', which does not train a reward model")
            if step and not _may_store(earlier[name], step):
                raise InputError(
                    f"{dotted} is '{given}', but {name} will not store that step; see its "
                    + ("train.keep_best and data.eval" if step == "best" else "train.steps")
                )
            parent[key] = needs[given] = join_path(root, name) + given.removeprefix(name)
    return needs


def _may_store(config: Config, step: str) -> bool:
    train = config.train
    if step == "best":
        return config.data.holds_out if train.keep_best == "auto" else bool(train.keep_best)
    return train.steps == "auto" or int(step) <= train.steps
