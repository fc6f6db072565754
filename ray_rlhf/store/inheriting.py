"""On resuming, a setting that the user left unset takes the stored run's value.

So a default can change without touching the runs that began with the old one.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from ray_rlhf.config.base import with_values
from ray_rlhf.config.loading import load_config, read_raw
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import ALTERNATIVES, Raw, set_value
from ray_rlhf.core.errors import InputError
from ray_rlhf.store.record import Record, is_fingerprint, recorded_name


def inherit(config: Config, stored: Record) -> tuple[Config, dict[str, Any]]:
    """The config with the run's values, and those that differ from its own, by dotted name.

    If they do not fit what the user did set, none is taken, and the comparison with the run then
    names the differences.
    """
    settings = list(_settings(config, ""))
    now = {name: value for name, value, _ in settings}
    taken = {
        name: was
        for name, value, is_set in settings
        if value == "auto" or not is_set
        if (was := stored.get(recorded_name(name, config), value)) != value
        if not is_fingerprint(was) and not _is_overruled(name, now, stored)
    }
    if not taken:
        return config, {}
    raw = read_raw(config)
    for name, value in taken.items():
        set_value(raw, name, value)
    try:
        return load_config(raw), taken
    except InputError:
        return config, {}


def inherited_note(taken: dict[str, Any]) -> list[str]:
    values = ", ".join(f"{name}={value!s:.40}" for name, value in taken.items())
    return [f"Unset settings keep the run's values: {values}"] if taken else []


def with_template_date(config: Config, stored: Raw) -> Config:
    """A chat template may print the date. A run keeps its first, from its `stored` config.yaml."""
    date = config.data.template_date or stored.get("data", {}).get("template_date")
    now = datetime.now().isoformat(timespec="seconds")
    return with_values(config, {"data.template_date": date or now})


def _is_overruled(name: str, now: dict[str, Any], stored: Record) -> bool:
    """Whether the setting has to follow another. A commit follows its hub id, when it is pinned."""
    if name == "algorithm.minibatch_size":
        return bool(stored.get("train.batch_size") != now["train.batch_size"])
    if name == "model.headers":  # a run that needed none has chosen none
        return stored.get(name) is None
    alternative = f"{name.partition('.')[0]}.{ALTERNATIVES.get(name)}"
    return name.endswith("revision") or now.get(alternative) not in (None, "auto")


def _settings(group: BaseModel, prefix: str) -> Iterator[tuple[str, Any, bool]]:
    """Each setting's dotted name, its value, and whether the user set it."""
    for key, value in group:
        if isinstance(value, BaseModel):
            yield prefix + key, value, True
            yield from _settings(value, f"{prefix}{key}.")
        elif key == "rewards":
            for number, reward in enumerate(value):
                yield from _settings(reward, f"rewards.{number}.")
        else:
            yield prefix + key, value, key in group.model_fields_set
