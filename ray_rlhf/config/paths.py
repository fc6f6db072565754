"""The settings that name files: making them absolute, and checking that they exist."""

import glob
import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ray_rlhf.config.fields import (
    STAGE_PREFIX,
    has_mark,
)
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.redaction import REFERENCE
from ray_rlhf.core.storage import is_uri

_PATHS = Mark.RUN, Mark.TEMPLATE, Mark.DATA, Mark.CODE, Mark.SHORT_FOR_PATH
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIX = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|txt|gz|jinja2?|j2)", re.IGNORECASE)


def matching_files(pattern: str) -> list[Path]:
    """What a path or a glob names, in a fixed order."""
    if Path(pattern).exists():
        return [Path(pattern)]
    # A bracket in a folder that exists is part of its name, and not a glob.
    root = next(folder for folder in Path(pattern).parents if folder.exists())
    rest = Path(pattern).relative_to(root)
    names = glob.glob(str(rest), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names)]


def split_step(name: str) -> tuple[str, str | None]:
    """`runs/demo@best` and `runs/demo@20` name a run and one of its steps."""
    found = re.fullmatch(r"(.+)@(best|\d+)", name)
    if not found or Path(expanded(name)).exists():
        return name, None
    return found[1], found[2]


def anchor_paths(raw: Raw, folder: Path) -> None:
    """Make relative paths absolute from `folder`, but not hub ids, modules or stages."""

    def anchored(word: re.Match[str]) -> str:
        """A file that a command names."""
        file = folder / word[0]
        return shlex.quote(str(file.absolute())) if file.is_file() else word[0]

    stages = raw["stages"] if isinstance(raw.get("stages"), dict) else {}
    for dotted, parent, key in strings(raw):
        dotted = STAGE_PREFIX.sub("", dotted)
        if has_mark(dotted, Mark.RUN) and split_step(parent[key])[0] in stages:
            continue
        if local := _local_path(dotted, parent[key], folder):
            parent[key] = "".join(local)
        elif has_mark(dotted, Mark.COMMAND):
            parent[key] = re.sub(r"(?<!\S)[\w./-]+\.\w+(?!\S)", anchored, parent[key])
        elif isinstance(parent, list) and has_mark(dotted.rpartition(".")[0], Mark.COMMAND):
            file = folder / parent[key]
            if re.fullmatch(r"[\w ./-]*[./][\w-]+", parent[key]) and file.is_file():
                parent[key] = str(file.absolute())


def resolve_output_dir(output_dir: str) -> str:
    """An absolute path or a URI. A submitted job's folder is temporary, so it uses ~/ray-rlhf."""
    if is_uri(output_dir):
        return output_dir.rstrip("/")
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if is_job and "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ and not output_dir.startswith("/"):
        raise InputError(
            f"output_dir: {output_dir} would be lost with this KubeRay pod. Give a URI, such as "
            "s3://bucket/run, or the absolute path of a persistent volume"
        )
    temporary = "/runtime_resources/working_dir_files/" in str(Path.cwd())
    root = Path.home() / "ray-rlhf" if temporary else Path.cwd()
    return str((root / expanded(output_dir)).resolve())


def input_paths(config: Config, uris: bool = False) -> Iterator[tuple[str, Path]]:
    """(dotted name, path or glob) of each local input and, with `uris`, of each remote one."""
    owners: dict[str, Any] = {f"rewards.{n}": reward for n, reward in enumerate(config.rewards)}
    owners["algorithm"] = config.algorithm
    in_memory = {
        f"{name}.path" for name, owner in owners.items() if getattr(owner, "function", None)
    }
    for dotted, parent, key in strings(config.model_dump()):
        if dotted not in in_memory and (local := _local_path(dotted, parent[key], Path.cwd())):
            yield dotted, Path(local[0])
        elif uris and has_mark(dotted, Mark.RUN) and is_uri(parent[key]):
            yield dotted, Path(parent[key])


def hub_settings(raw: Raw) -> list[tuple[str, Raw, str, str]]:
    """For each setting that may be a hub id: its dotted name, group and key, and its revision's."""
    return [
        (dotted, group, key, "revision" if key in ("name", "path") else f"{key}_revision")
        for dotted, group, key in strings(raw)
        if has_mark(dotted, Mark.RUN, Mark.TEMPLATE, Mark.DATA)
    ]


def check_paths(config: Config, skip: Collection[str] = ()) -> None:
    for dotted, path in input_paths(config):
        if str(path) not in skip and not matching_files(str(path)):
            raise InputError(f"{dotted}: {path} does not exist")


def _local_path(dotted: str, value: str, folder: Path) -> tuple[str, str] | None:
    """If the setting names a local file: its absolute path, and any `:function` after it."""
    if not has_mark(dotted, *_PATHS) or not value or REFERENCE.search(value):
        return None
    if is_uri(value):
        if has_mark(dotted, Mark.RUN):
            return None
        raise InputError(f"{dotted}: only a run or a model can be a URI; download {value}")
    if has_mark(dotted, Mark.CODE):
        file, colon, name = value.rpartition(":")
        if not file.endswith(".py"):
            return None
        return str((folder / expanded(file)).resolve()), colon + name
    path = folder / expanded(value)
    if not path.exists() and HUB_ID.fullmatch(value) and not _FILE_SUFFIX.fullmatch(value):
        return None
    # Do not resolve the file itself: a link's target in the hub's cache has no suffix.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name), ""


def expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for a ~name of no user)


def strings(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """(dotted name, container, key) of every string in nested settings."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, str):
            yield f"{prefix}{key}", node, key
        elif isinstance(value, dict | list):
            yield from strings(value, f"{prefix}{key}.")
