"""From a file, a recipe's name or a dictionary, plus overrides, to checked settings."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ray_rlhf.config import migrations
from ray_rlhf.config.algorithms import (
    PRESETS,
    CustomOfflineSettings,
    CustomOnlineSettings,
    declared_by,
)
from ray_rlhf.config.base import suggest
from ray_rlhf.config.env import EnvSettings
from ray_rlhf.config.fields import flatten
from ray_rlhf.config.paths import anchor_paths, hub_settings
from ray_rlhf.config.secrets import hide_written
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw, apply_override, read_yaml, set_value
from ray_rlhf.config.user_code import UserCode, path_of
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import check_structure
from ray_rlhf.core.redaction import scrub

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

STORED_HEADER = (
    "# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.\n"
)
_PACKAGE = Path(__file__).resolve().parent.parent
# The wheel carries the repository's configs/ as ray_rlhf/recipes.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Settings from a YAML file, a recipe's name, a dictionary or other settings.

    Each override is `dotted.key=value`. Wrong settings raise `InputError`.
    """
    raw = read_raw(source)
    if "stages" in raw:
        raise InputError("these settings have `stages`, so they are a pipeline and not one run's")
    if "space" in raw:
        raise InputError("these settings have a `space`, so they are for `ray-rlhf sweep`")
    is_stored = isinstance(source, str | os.PathLike) and _is_stored(find_file(os.fspath(source)))
    pins = [
        (group, key, group[key], own, group.get(own)) for _, group, key, own in hub_settings(raw)
    ]
    for override in overrides:
        apply_override(raw, override)
    for group, key, name, own, commit in pins if is_stored else ():
        if group.get(key) != name and commit and group.get(own) == commit:
            group[own] = None  # a run pinned the repository that an override has now replaced
    anchor_paths(raw, Path.cwd())
    return _validate(raw)


def read_raw(source: ConfigSource) -> Raw:
    """Unchecked settings. A file's input paths are made absolute."""
    if isinstance(source, Config | Mapping):
        check_structure(source, "the config")
        return _plain(source)
    path = find_file(os.fspath(source))
    raw = read_yaml(path)
    if _is_stored(path):
        _migrate(raw, path)
    raw.setdefault("output_dir", f"runs/{path.stem}")
    anchor_paths(raw, path.absolute().parent)
    return raw


def _is_stored(path: Path) -> bool:
    """Whether a run or a sweep wrote these settings."""
    if path.name == "best.yaml" and path.with_name("sweep.json").is_file():
        return True
    return path.read_bytes().startswith(STORED_HEADER.encode())


def _migrate(raw: Raw, path: Path) -> None:
    stored = flatten(raw)
    for dotted, value in migrations.config_file(stored, path.stat().st_mtime).items():
        if dotted not in stored or stored[dotted] != value:
            set_value(raw, dotted, value)


def recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def find_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name in (recipes := recipe_files()):
        return recipes[name]
    if Path(name).suffix or "/" in name:
        raise InputError(f"there is no config file {name}")
    raise InputError(f"'{name}' is neither a file nor a recipe; {suggest(name, recipes)}")


class _InMemory(dict[str, Any]):
    """The settings of a user's code, as a dictionary that also holds the function or class."""

    original: UserCode


def with_algorithm(raw: Raw, kind: Any) -> Raw:
    """The settings with the user's class as the algorithm. Those that it has too are kept."""
    declared = declared_by(kind, path_of(kind))
    online = declared["trains_on"] == "prompts"
    settings: Any = CustomOnlineSettings if online else CustomOfflineSettings
    given = raw["algorithm"] if isinstance(raw.get("algorithm"), dict) else {}
    if given.get("name", "custom") != "custom":
        shared = set(settings.model_fields)
        if given["name"] == "dpo":
            shared.discard("loss")
        given = {key: value for key, value in given.items() if key in shared}
    held = _InMemory({"args": {}} | given | declared, name="custom", path=path_of(kind))
    held.original = settings.of(kind, **declared)
    return raw | {"algorithm": held}


def _plain(value: Any) -> Any:
    """A deep copy of settings, as dictionaries and lists. What was left unset stays so."""
    if isinstance(value, UserCode) and value.function is not None:
        held = _InMemory(_given(value), args=dict(dict(value)["args"]))
        held.original = value
        return held
    if isinstance(value, _InMemory):
        again = _InMemory(value, args=dict(value["args"]))
        again.original = value.original
        return again
    if isinstance(value, EnvSettings) and (objects := value.in_memory):
        tools = [objects.get(tool, tool) if isinstance(tool, str) else tool for tool in value.tools]
        value = _given(value) | {"tools": tools, "path": objects.get(value.path or "", value.path)}
    if isinstance(value, BaseModel | Mapping):
        given = _given(value) if isinstance(value, BaseModel) else value
        return {key: _plain(item) for key, item in given.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _given(settings: BaseModel) -> Raw:
    """Without the plain values that are unset. `name` and `type` tell kinds of settings apart."""
    kept = settings.model_fields_set | {"name", "type"}
    return {
        key: value
        for key, value in settings
        if key in kept or isinstance(value, BaseModel | dict | list)
    }


def _validate(raw: Raw) -> Config:
    # An empty section reads as null, and gets its defaults. Only `lora: null` means something.
    raw = {key: value for key, value in raw.items() if value is not None or key == "lora"}
    hide_written("", raw)
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(scrub(explain(error, raw))) from None
    rewards = zip(config.rewards, raw.get("rewards", ()), strict=True)
    callbacks = zip(config.callbacks, raw.get("callbacks", ()), strict=False)  # may be one string
    for own, given in (*rewards, *callbacks, (config.algorithm, raw["algorithm"])):
        held = isinstance(given, _InMemory) and isinstance(own, UserCode)
        if held and given["path"] == dict(given.original)["path"]:
            own._function = given.original.function  # type: ignore[union-attr]
    return config


def explain(error: ValidationError, raw: Raw) -> str:
    """One line for each wrong setting, under the name that the user knows it by."""
    wants: dict[str, list[str]] = {}
    found: dict[str, str] = {}
    for fault in error.errors():
        keys, context = _user_keys(fault["loc"], raw), fault.get("ctx", {})
        tag_key = str(context.get("discriminator")).strip("'")
        value = ""
        match fault["type"]:
            case "missing":
                keys, text = [*keys, str(fault["loc"][-1])], "is required"
            case "union_tag_not_found":
                keys, text = [*keys, tag_key], "is required"
            case "union_tag_invalid":
                known = context["expected_tags"].replace("'", "").split(", ")
                keys = [*keys, tag_key]
                text = f"'{context['tag']}' is unknown; {suggest(context['tag'], known)}"
                if preset := keys == ["algorithm", "name"] and _preset(context["tag"]):
                    text = f"'{context['tag']}' is a choice of settings; write {{{preset}}}"
            case "value_error":
                text = str(context["error"])
            case "model_type" | "model_attributes_type":
                text, value = "should be a group of settings", f", not {fault['input']!r}"
            case _:
                text = fault["msg"].removeprefix("Input ").partition(", unable")[0]
                value = f", not {fault['input']!r}"
        name = ".".join(keys)
        wants.setdefault(name, []).append(text)
        found.setdefault(name, value)
    return "\n".join(
        f"{name}: ".removeprefix(": ")
        + " or ".join(texts).replace(" or should be", " or")
        + found[name]
        for name, texts in wants.items()
    )


def _preset(name: str) -> str | None:
    presets = {key.replace("_", ""): settings for key, settings in PRESETS.items()}
    return presets.get(re.sub(r"[\W_]", "", name.lower()))


def _user_keys(location: tuple[int | str, ...], node: Any) -> list[str]:
    """Pydantic's path to a value, less the names of the union members that it tried."""
    keys = []
    for part in location:
        if part in (
            node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        ):
            keys.append(str(part))
            node = node[part]
    return keys
