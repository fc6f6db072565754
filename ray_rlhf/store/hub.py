"""What the hub and its cache say about a model or a data set. No call needs a file listing."""

import re
from contextlib import suppress
from pathlib import Path

from ray_rlhf.config.paths import HUB_ID

_USUAL_FILES = {
    "model": ("config.json", "adapter_config.json", "tokenizer_config.json"),
    "dataset": ("README.md",),
}


def is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def commit_of(name: str, revision: str | None, kind: str = "model") -> str | None:
    """The commit that a branch or tag is at. If the hub does not know it, loading will say so."""
    if is_commit(revision):
        return revision
    for file in _USUAL_FILES[kind]:
        if path := downloaded(name, file, revision, kind):
            return path.parent.name  # the cache's folder is named after the commit
    if kind == "dataset":
        from huggingface_hub import dataset_info

        with suppress(Exception):  # the hub's own errors, and those of its HTTP client
            return dataset_info(name, revision=revision).sha
    return revision


def downloaded(name: str, file: str, revision: str | None, kind: str = "model") -> Path | None:
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(name, file, revision=revision, repo_type=kind))
    return None
