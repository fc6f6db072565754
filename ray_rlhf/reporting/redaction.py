"""A config's settings without its secrets, for reports and trackers that others may see."""

import re
from collections.abc import Mapping
from typing import Any

from ray_rlhf.config.secrets import written_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.redaction import without_secrets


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


def has_secrets(settings: Mapping[str, Any]) -> bool:
    """Whether a file with these settings should be its owner's alone."""
    return bool(written_secrets(settings))
