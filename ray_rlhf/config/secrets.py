"""`${env:NAME}` in settings. It is stored as written, and expanded where it is used."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.core import redaction

T = TypeVar("T")
_SECTIONS: Any = {"rewards": True, "env": True, "tracking": True, "rollout": {"vllm"}}


def expanded(value: T, name: str = "") -> T:
    """A copy of some settings with each `${env:NAME}` replaced. All their secrets become hidden."""
    node: Any = value
    if isinstance(node, BaseModel):
        own = {key: expanded(one, f"{name}.{key}") for key, one in node if key != "id"}
        node = node.model_copy(update=own)
    elif type(node) is dict:
        node = {key: expanded(one, f"{name}.{key}") for key, one in node.items()}
    elif type(node) is list:
        node = [expanded(one, f"{name}.{number}") for number, one in enumerate(node)]
    elif type(node) is str:
        node = redaction.expand(node)
    redaction.hide_written(name, value)
    return node


def variables(config: Config) -> set[str]:
    """The environment variables that the settings name."""
    values = flatten(config.model_dump(include=_SECTIONS)).values()
    return {name for one in values for name in redaction.REFERENCE.findall(str(one))}


def written_secrets(settings: Mapping[str, Any]) -> list[str]:
    """The secrets that are written out in these settings, which may be nested."""
    parts = redaction.secrets_in("", dict(settings))
    return [part for part in parts if not redaction.REFERENCE.search(part)]
