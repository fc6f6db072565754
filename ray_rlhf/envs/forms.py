"""The two forms of an environment: TRL's, whose methods are tools, and Gym's, with `step`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray_rlhf.config.env import EnvSettings
from ray_rlhf.core.input_limits import OBSERVATION, ROW_TEXT, check_structure
from ray_rlhf.core.records import Messages

Observation = str | Messages | None
_MESSAGE_KEYS = ("role", "name", "tool_calls", "tool_call_id", "reasoning_content")


class Step(NamedTuple):
    observation: Observation
    reward: float
    done: bool
    truncated: bool = False


def takes_text(kind: type, settings: EnvSettings) -> bool:
    if settings.form == "auto":
        return hasattr(kind, "step") and not hasattr(kind, "get_reward")
    return settings.form == "text"


def has_reward(kind: type, settings: EnvSettings) -> bool:
    return takes_text(kind, settings) or hasattr(kind, "get_reward")


def is_skyrl(kind: Any) -> bool:
    """SkyRL's environments get their row in the constructor, and start with `init(prompt)`."""
    return hasattr(kind, "init") and not hasattr(kind, "reset")


def closes(kind: type) -> bool:
    """A `close` that has arguments is a tool."""
    close = getattr(kind, "close", None)
    return callable(close) and len(inspect.signature(close).parameters) <= 1


def tool_methods(kind: type, settings: EnvSettings) -> dict[str, Callable[..., Any]]:
    others = ["reset", "get_reward"]
    if closes(kind):
        others.append("close")
    methods = () if takes_text(kind, settings) else inspect.getmembers(kind, inspect.isfunction)
    return {name: method for name, method in methods if name not in others and name[0] != "_"}


def accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def read_reset(returned: Any) -> Observation:
    """Gymnasium and SkyRL return a pair, whose second part is only information."""
    return _observation(returned[0] if isinstance(returned, tuple) else returned, is_prompt=True)


def read_step(returned: Any) -> Step:
    match returned:
        case {"observations": observation, "reward": reward, "done": done}:
            return Step(_observation(observation), read_reward(reward) or 0.0, bool(done))
        case (observation, reward, done) | (observation, reward, done, _):
            return Step(_observation(observation), read_reward(reward) or 0.0, bool(done))
        case (observation, reward, ended, cut, _):
            done, truncated = bool(ended or cut), bool(cut and not ended)
            return Step(_observation(observation), read_reward(reward) or 0.0, done, truncated)
    raise TypeError(f"step should return (observation, reward, done), not {returned!r:.80}")


def read_reward(returned: Any) -> float | None:
    try:
        if returned is None or math.isfinite(returned):
            return None if returned is None else float(returned)
    except TypeError:
        pass
    raise TypeError(f"a reward should be a finite number, not {returned!r:.80}")


def as_text(value: Any, is_prompt: bool = False) -> str:
    """As TRL shows a result, but with content parts joined, and only what UTF-8 can hold."""
    check_structure(value, "the result")
    if value and isinstance(value, list) and all(_has(part, "type", "text") for part in value):
        value = "".join(part["text"] for part in value)
    text = str(value)
    if is_prompt:
        ROW_TEXT.check(len(text), "the prompt")
    elif len(text) > OBSERVATION.most:  # the sampler cuts it further, by tokens
        cut = f"\n[... cut at {OBSERVATION} ...]\n"
        half = (OBSERVATION.most - len(cut)) // 2
        text = text[:half] + cut + text[-half:]
    return text.encode(errors="replace").decode()


def _observation(value: Any, is_prompt: bool = False) -> Observation:
    listed = [value] if isinstance(value, Mapping) else value
    if isinstance(listed, list) and all(_has(item, "role", "content") for item in listed):
        check_structure(listed, "the observation")
        messages, size = [], 0
        for given in listed:
            text = "" if given["content"] is None else as_text(given["content"], is_prompt)
            kept = {key: part for key, part in given.items() if key in _MESSAGE_KEYS}
            ROW_TEXT.check(size := size + len(text) + len(str(kept)), "the list of messages")
            messages.append(kept | {"content": text})
        return messages or None
    return None if value is None else as_text(value, is_prompt)


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in keys)
