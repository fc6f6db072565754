"""Putting what a Python program passes, such as a reward function, into a run's settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray_rlhf.config.loading import ConfigSource, read_raw
from ray_rlhf.config.rewards import BaseReward, FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw, set_value
from ray_rlhf.config.training import CallbackSettings

GivenReward = Callable[..., Any] | BaseReward | Mapping[str, Any]
GivenRewards = GivenReward | Sequence[GivenReward]


def with_callbacks(settings: Raw | Config, callbacks: Any) -> Raw:
    def listed(given: Any) -> list[Any]:
        if given is None:
            return []
        return list(given) if isinstance(given, list | tuple) else [given]

    raw = read_raw(settings)
    raw["callbacks"] = listed(raw.get("callbacks")) + [
        callback
        if isinstance(callback, str | Mapping | CallbackSettings)
        else CallbackSettings.of(callback)
        for callback in listed(callbacks)
    ]
    return read_raw(raw)


def with_arguments(
    settings: ConfigSource,
    rewards: GivenRewards | None,
    data: object,
    eval_data: object,
) -> Raw:
    """The settings, with the caller's rewards put in and the data that it replaces taken out."""
    raw = read_raw(settings)
    if rewards is not None:
        listed = rewards if isinstance(rewards, Sequence) else [rewards]
        raw["rewards"] = [
            FunctionReward.of(reward) if callable(reward) else reward for reward in listed
        ]
    if data is not None:
        set_value(raw, "data.train", None)
    if eval_data is not None:
        set_value(raw, "data.eval", None)
        set_value(raw, "data.eval_fraction", None)
    return read_raw(raw)
