"""Pinning a hub model to one commit, for every worker and for resuming."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from ray_rlhf.config.base import with_values
from ray_rlhf.config.paths import resolve_output_dir
from ray_rlhf.config.settings import Config
from ray_rlhf.runs.files import stored_settings
from ray_rlhf.runs.finished import is_run, open_run
from ray_rlhf.storage import is_uri


def with_revision(config: Config) -> Config:
    """Unless one is given, it is that of the run being resumed or continued, or else the latest."""
    model, revision = config.model, None
    if not (is_uri(model.name) or Path(model.name).exists()):
        earlier = []
        if config.train.resume:
            earlier.append(stored_settings(resolve_output_dir(config.output_dir)).get("model", {}))
        if model.adapter and is_run(model.adapter):
            earlier.append(dict(open_run(model.adapter).model))
        pinned = (one.get("revision") for one in earlier if one.get("name") == model.name)
        revision = _commit(model.name, model.revision or next(filter(None, pinned), None))
    return with_values(config, {"model.revision": revision})


@cache
def _commit(name: str, revision: str | None) -> str | None:
    """If the hub does not know it, loading the model will say so."""
    from huggingface_hub import hf_hub_download

    if not re.fullmatch("[0-9a-f]{40}", revision or ""):
        with suppress(OSError, ValueError):  # the cache's folder is named after the commit
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    return revision
