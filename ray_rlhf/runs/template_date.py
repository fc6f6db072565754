"""A chat template may print today's date. A run keeps its first date, so that it can resume."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

import yaml

from ray_rlhf.config.base import with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.storage import Remote, is_uri


def with_template_date(config: Config, uri: str) -> Config:
    """Set `data.template_date` to that of the run at `uri`, or for a new run to the present."""
    if config.data.template_date:
        return config
    date = (config.train.resume and _stored(uri)) or datetime.now().isoformat(timespec="seconds")
    return with_values(config, {"data.template_date": date})


def _stored(uri: str) -> str | None:
    """A run that stored no date has that of its config.yaml."""
    with suppress(OSError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        if is_uri(uri):
            with Remote(uri).read("config.yaml") as file:
                return yaml.safe_load(file.read())["data"]["template_date"]
        path = Path(uri, "config.yaml")
        written = datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")
        return yaml.safe_load(path.read_bytes())["data"].get("template_date") or written
    return None
