"""A chat template may print today's date. A run keeps its first date, so that it can resume."""

from datetime import datetime
from pathlib import Path

from ray_rlhf.config.base import with_values
from ray_rlhf.config.loading import read_raw
from ray_rlhf.config.settings import Config
from ray_rlhf.runs.files import stored_settings
from ray_rlhf.storage import is_uri


def with_template_date(config: Config, uri: str) -> Config:
    """Set `data.template_date` to that of the run at `uri`, or for a new run to the present."""
    if config.data.template_date:
        return config
    date = (config.train.resume and _stored(uri)) or datetime.now().isoformat(timespec="seconds")
    return with_values(config, {"data.template_date": date})


def _stored(uri: str) -> str | None:
    if is_uri(uri) or not (file := Path(uri, "config.yaml")).is_file():
        return stored_settings(uri).get("data", {}).get("template_date")
    return read_raw(file).get("data", {}).get("template_date")
