"""A config's settings without its secrets, for reports and trackers that others may see."""

import re
from typing import Any

from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten

_SECRET = re.compile(r"\.args\..*(key|token|secret|password|auth)|\.api_key$", re.IGNORECASE)


def redacted_settings(config: Config) -> dict[str, Any]:
    """By dotted name. A URL loses its login and query, and a secret argument its value."""
    shown = flatten(config.model_dump(mode="json"))
    for name, value in shown.items():
        if isinstance(value, str) and _SECRET.search(name):
            shown[name] = "(hidden)"
        elif name.endswith(".mcp") and not re.match(r"\w+://", value):
            shown[name] = re.sub(
                r"(?is)\S*(key|token|secret|password|auth|://).*", "(hidden)", value
            )
        elif isinstance(value, str) and re.match(r"\w+://", value):
            shown[name] = re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return shown
