"""The record of a run's inputs, and what it means when one of them has changed.

A record maps each setting's dotted name to its value. A file, a data set or a piece of code is in
it by its fingerprint, so it may move. `rewards.0.path's helper.py` is such a name.
"""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ray_rlhf.config.fields import (
    declared_effect,
    flatten,
    has_mark,
    is_under,
)
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.secrets import is_unchanged, sealed, unsealed
from ray_rlhf.config.settings import Config

Record = dict[str, Any]
CONTENT = "sha256:"  # what a fingerprint starts with
_SAMPLING = ("rewards", "rollout", "env", "sandbox")


class Change(NamedTuple):
    name: str
    effect: Effect
    text: str


def recorded_settings(config: Config, without_defaults: bool = False) -> Record:
    """The settings that affect the run's weights or its scores, with no secret in them."""
    unused = [] if "rollout" in config.roles else ["rewards.", "rollout.", "env."]
    if not config.uses_sandbox:
        unused.append("sandbox.")
    if not config.train.depends_on_steps:
        unused.append("train.steps")
    record = {}
    dumped = config.model_dump(mode="json", exclude_defaults=without_defaults)
    for dotted, value in flatten(dumped).items():
        if not _is_recorded(dotted) or dotted.startswith(tuple(unused)):
            continue
        if value and has_mark(dotted, Mark.CODE, Mark.COMMAND):
            value = _without_folders(value) if has_mark(dotted, Mark.COMMAND) else Path(value).name
        name = recorded_name(dotted, config)
        record[name] = sealed(name, value)
    if weights := config.data.weights:
        record["data.train's weights"] = [round(weight / sum(weights), 9) for weight in weights]
    return record


def recorded_name(dotted: str, config: Config) -> str:
    """Only the summed rewards are numbered, so an `eval_only` one may come and go anywhere."""
    if not (found := re.fullmatch(r"rewards\.(\d+)(\..*)", dotted)):
        return dotted
    return f"rewards.{_reward_keys(config)[int(found[1])]}{found[2]}"


def is_fingerprint(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(CONTENT)


def changes(stored: Record, now: Record, config: Config) -> list[Change]:
    """How the inputs `now`, which are those of `config`, differ from the stored ones."""
    # A record lacks the settings that are newer than it. At its default, such a one is no change.
    defaults = recorded_settings(config).keys() - recorded_settings(config, True).keys()
    return [
        Change(name, effect_of(name, config), _described(name, stored.get(name), now.get(name)))
        for name in stored | now
        if name in stored or name not in defaults
        if not is_unchanged(name, stored.get(name), now.get(name))
    ]


def listed(found: Iterable[Change]) -> str:
    """The gravest few, for a message."""
    return "; ".join(change.text for change in sorted(found, key=lambda entry: -entry.effect)[:5])


def effect_of(name: str, config: Config) -> Effect:
    if not config.online and name.startswith(_SAMPLING):
        return Effect.EVALUATION
    if name.startswith("rewards.("):
        return Effect.EVALUATION
    setting, _, part = name.partition("'s ")
    if part and setting.startswith("model.") and name != "model.name's config.json":
        return Effect.TRAINING  # other weights of the same shapes would fit the checkpoint
    if (declared := declared_effect(setting)) is not None:
        return declared
    return Effect.CODE if part and has_mark(setting, Mark.CODE) else Effect.TRAINING


def changes_scores(name: str, metric: str, config: Config) -> bool:
    """Whether values of the metric from before and after a change of this input do not compare."""
    section, parts = name.partition(".")[0], metric.split("/")
    if section == "rewards":
        return _is_reward_of(name, parts, config)
    if name == "data.eval" or name.startswith(("data.train", "data.eval_sets.")):
        return name.partition("'s")[0] == _rows_of(parts, config)
    if section == "algorithm":
        return any(part in parts for part in ("loss", "margin", "teacher_kl"))
    if section in (*_SAMPLING, "seed") or name in ("eval.temperature", "eval.samples_per_prompt"):
        return config.online or "loss" not in parts
    if section in ("train", "lora") or name == "eval.every":
        return name.startswith("train.keep_best")
    return effect_of(name, config) > Effect.NOTHING


def _is_recorded(dotted: str) -> bool:
    """Trusting a repository changes no result, even where the user's own `args` say so."""
    is_trust = dotted.endswith((".trust_remote_code", "_trust_remote_code"))
    return not (is_trust or is_under(dotted, Mark.UNRECORDED))


def _is_reward_of(name: str, metric: list[str], config: Config) -> bool:
    """A metric is of one reward, or of their sum, or of none."""
    own = tuple(
        f"rewards.{key}."
        for key, reward in zip(_reward_keys(config), config.rewards, strict=True)
        if reward.id in metric[1:] or (metric[-1] == "accuracy" and reward.type == "math")
    )
    if own:
        return name.startswith(own) and not re.fullmatch(r"rewards\.[^.]+\.weight", name)
    is_summed = not name.startswith("rewards.(")
    return metric[-1].startswith("pass@") or ("reward" in metric and is_summed)


def _rows_of(metric: list[str], config: Config) -> str:
    if metric[0] != "eval":
        return "data.train"
    is_named = len(metric) > 2 and metric[1] in config.data.eval_sets
    return f"data.eval_sets.{metric[1]}" if is_named else "data.eval"


def _reward_keys(config: Config) -> list[str]:
    summed = [reward.id for reward in config.rewards if not reward.eval_only]
    return [
        f"({reward.id})" if reward.eval_only else str(summed.index(reward.id))
        for reward in config.rewards
    ]


def _without_folders(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    return " ".join(Path(word).name if word.startswith("/") else word for word in words)


def _described(name: str, before: Any, after: Any) -> str:
    was, now = unsealed(name, before), unsealed(name, after)
    if is_fingerprint(was) or is_fingerprint(now):
        if was is None or now is None:
            return f"{name} is new" if was is None else f"{name} is gone"
        also = ", or is tokenised differently now" if name == "data.train" else ""
        return f"{name} has other content{also}"
    if was == now:  # they differ in what is hidden
        return f"{name} has changed"
    shown = ("unset" if value is None else f"{value!r:.60}" for value in (was, now))
    return "{} was {} and is now {}".format(name, *shown)
