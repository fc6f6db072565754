"""`train`, from settings to a finished run's folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray_rlhf.commands.pipeline import train_stages
from ray_rlhf.commands.train import train_one
from ray_rlhf.config.loading import ConfigSource, load_config, read_raw
from ray_rlhf.config.rewards import BaseReward, FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.stages import load_stages
from ray_rlhf.data.rows import InMemory
from ray_rlhf.errors import InputError
from ray_rlhf.places import is_address

GivenReward = Callable[..., Any] | BaseReward | Mapping[str, Any]


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    rewards: GivenReward | Sequence[GivenReward] | None = None,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
) -> Path | str:
    """Train, and return the run's folder or its address; for a pipeline, its last stage's.

    `config` and `overrides` are as for `load_config`. `rewards` (callables or reward settings),
    `data` and `eval_data` (prompts or rows) take the place of those in the settings.
    """
    raw = read_raw(config)
    if "stages" not in raw:
        settings = _in_place_of(load_config(raw, overrides), rewards, data, eval_data)
        place = train_one(settings, data, eval_data)
    elif any(given is not None for given in (rewards, data, eval_data)):
        raise InputError("a pipeline's stages name their own rewards and data")
    else:
        place = train_stages(load_stages(raw, overrides))
    return place if is_address(place) else Path(place)


def _in_place_of(
    config: Config,
    rewards: GivenReward | Sequence[GivenReward] | None,
    data: InMemory | None,
    eval_data: InMemory | None,
) -> Config:
    """The settings, less what the caller's own rewards and rows replace."""
    raw, sources = dict(config), dict(config.data)
    if rewards is not None:
        listed = rewards if isinstance(rewards, Sequence) else [rewards]
        raw["rewards"] = [FunctionReward.of(one) if callable(one) else one for one in listed]
    if data is not None:
        sources["train"] = None
    if eval_data is not None:
        sources["eval"] = sources["eval_fraction"] = None
    return load_config(raw | {"data": sources})
