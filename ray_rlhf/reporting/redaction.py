"""Settings and episodes without their secrets, for files and trackers that others may see."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_rlhf.config.secrets import expanded, written_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.records import LoggedSample
from ray_rlhf.redaction import scrub, without_secrets


def redacted_settings(config: Config) -> dict[str, Any]:
    """By dotted name."""
    shown = flatten(config.model_dump(mode="json"))
    return {name: redacted(name, value) for name, value in shown.items()}


def redacted(name: str, value: Any) -> Any:
    """A URL loses its login and query, and a secret its value. `value` may be nested."""
    if isinstance(value, dict):
        return {key: redacted(f"{name}.{key}", one) for key, one in value.items()}
    if isinstance(value, list):
        return [redacted(f"{name}.{number}", one) for number, one in enumerate(value)]
    value = without_secrets(name, value)
    if isinstance(value, str) and re.match(r"[\w+.-]+://", value):
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return value


def redacted_episode(config: Config, episode: LoggedSample) -> LoggedSample:
    """One that holds a secret of `env` also loses its token ids, which would spell it."""
    expanded(config.env)  # this process may not have seen those secrets yet
    texts = {name: getattr(episode, name) for name in ("prompt", "response", "messages")}
    if (shown := _scrubbed(texts)) == texts:
        return episode
    return replace(episode, **shown, prompt_ids=[], response_ids=[], response_mask=[])


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return scrub(value) if isinstance(value, str) else value


def has_secrets(settings: Mapping[str, Any]) -> bool:
    """Whether a file with these settings should be its owner's alone."""
    return bool(written_secrets(settings))
