"""Settings and episodes without their secrets, for files and trackers that others may see."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_rlhf.config.secrets import expanded, written_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.core.records import LoggedSample
from ray_rlhf.core.redaction import scrub, without_secrets


def redacted_settings(config: Config) -> dict[str, Any]:
    """By dotted name."""
    sections = config.model_dump(mode="json")
    return flatten({name: redacted(name, section) for name, section in sections.items()})


def redacted(name: str, value: Any) -> Any:
    """A secret loses its value, and a URL also its login and query. `value` may be nested."""
    return _with_bare_urls(without_secrets(name, value))


def _with_bare_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_bare_urls(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_with_bare_urls, value))
    if isinstance(value, str) and re.match(r"[\w+.-]+://", value):
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return value


def redacted_episode(config: Config, episode: LoggedSample) -> LoggedSample:
    """One that holds a secret of `env` also loses its token ids, which would spell it."""
    expanded(config.env)  # this process may not have seen those secrets yet
    texts = {name: getattr(episode, name) for name in ("prompt", "response", "messages")}
    if (shown := scrub(texts)) == texts:
        return episode
    return replace(episode, **shown, prompt_ids=[], response_ids=[], response_mask=[])


def has_secrets(settings: Mapping[str, Any]) -> bool:
    """Whether a file with these settings should be its owner's alone."""
    return bool(written_secrets(settings))
