"""Reading settings, from YAML and from `dotted.key=value` overrides, into plain dictionaries."""

import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from ruamel.yaml import ScalarNode

from ray_rlhf.config import migrations
from ray_rlhf.config.documents import Reader, read_document
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import CONFIG_SIZE, NESTING

Raw = dict[str, Any]

# Values of these keys are taken as typed: "summarize: {article}" is text, not a YAML mapping.
_TEXT_KEYS = re.compile(
    r"output_dir|data\.(system_prompt|prompt_template|answer_phrase|chunk_prefix)"
    r"|data\.(train|eval|eval_sets\.[^.]+)\.\d+\.(name|prompt_template)"
    r"|model\.(eos_token|headers\.\w+)|rewards\.\d+\.(id|label|rubric|api_key)"
)
# Pairs of settings that exclude each other. Setting one removes the other.
ALTERNATIVES = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "data.eval": "eval_fraction",
    "data.eval_fraction": "eval",
}
# These are short for {path: ...}.
_BARE_PATHS = re.compile(r"data\.(train|eval|eval_sets\.[^.]+)(\.\d+)?|callbacks\.\d+")
STAGE_PREFIX = re.compile(r"^stages\.[^.]+\.")
# What a pipeline or a sweep puts around the name of a run's setting.
_AROUND = re.compile(rf"{STAGE_PREFIX.pattern}|^(base|settings|space)\.|\.choice\.\d+")


class _SettingsReader(Reader):
    """A setting that is text takes the scalar as it is spelt, so `1.10` does not become `1.1`."""

    def scalar(self, node: ScalarNode, dotted: str) -> Any:
        name = _AROUND.sub("", dotted)
        if name == "lora" and not node.value and not node.style:
            return {}  # its lines are all commented out. Only `lora: null` turns LoRA off
        types = _types(Config, name.split("."))
        if str not in types and not _BARE_PATHS.fullmatch(name):
            return self.typed(node)
        if str(node.tag).endswith(":null"):
            return None
        if node.value.lower() == "false" and NoneType in types:
            return self.typed(node)  # it may mean "none", so it is refused unless it is quoted
        return node.value

    def key(self, node: ScalarNode, parent: str) -> Any:
        is_users = Any in _types(Config, _AROUND.sub("", parent).split("."))
        return self.typed(node) if is_users else node.value


class _StoredReader(_SettingsReader):
    def typed(self, node: ScalarNode) -> Any:
        return migrations.yaml_1_1_scalar(node.value, super().typed(node))


def _types(annotation: Any, keys: list[str]) -> set[Any]:
    """The types that the setting at `keys` may have, over all the members of any union."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _types(arguments[0], keys)
    if origin in (Union, UnionType):
        return set().union(*(_types(member, keys) for member in arguments))
    if annotation is Any or not keys:
        return {origin or annotation}
    if origin in (list, dict):
        return _types(arguments[-1], keys[1:])
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    if is_section and keys[0] in annotation.model_fields:
        return _types(annotation.model_fields[keys[0]].annotation, keys[1:])
    return set()


def read_yaml(path: Path) -> Raw:
    return read_settings(read_document(path), path)


def read_settings(content: bytes, origin: object) -> Raw:
    """The file of a run, a pipeline or a sweep."""
    reader = _StoredReader if migrations.is_yaml_1_1(content) else _SettingsReader
    return reader(origin).settings(content)


def apply_override(raw: Raw, override: str) -> None:
    set_value(raw, *read_override(override))


def read_override(override: str) -> tuple[str, Any]:
    dotted, equals, text = override.partition("=")
    CONFIG_SIZE.check(len(override), f"the override {dotted:.80}")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"'{override}' is not an override; write dotted.key=value")
    NESTING.check(dotted.count("."), f"the override {dotted:.80}")
    if _TEXT_KEYS.fullmatch(dotted.removeprefix("settings.")) and text not in ("", "null"):
        return dotted, text
    return dotted, _SettingsReader(f"the override {dotted}").parse(text, dotted)


def set_value(raw: Raw, dotted: str, value: Any) -> None:
    keys = dotted.split(".")
    NESTING.check(len(keys), f"the setting {dotted:.80}")
    node: Any = raw
    for depth, key in enumerate(keys):
        slot = _slot(node, key, ".".join(keys[:depth]))
        if depth == len(keys) - 1:
            node[slot] = value
            if value not in (None, "auto") and dotted in ALTERNATIVES:
                node.pop(ALTERNATIVES[dotted], None)
            break
        if node[slot] is None:
            node[slot] = [] if keys[depth + 1].isdecimal() else {}
        elif node[slot] == "auto":
            node[slot] = {}
        elif isinstance(node[slot], str) and _BARE_PATHS.fullmatch(".".join(keys[: depth + 1])):
            node[slot] = {"path": node[slot]}
        node = node[slot]


def _slot(node: Any, key: str, parent: str) -> str | int:
    """The key or index in `node`, which is created if new. One past a list's end appends."""
    if isinstance(node, dict):
        node.setdefault(key, None)
        return key
    if not isinstance(node, list):
        raise InputError(f"{parent} is a single value, so it has no '{key}'")
    if not key.isdecimal() or int(key) > len(node):
        raise InputError(f"{parent} is a list of {len(node)}, numbered from 0; it has no '{key}'")
    if int(key) == len(node):
        node.append(None)
    return int(key)


def flatten(node: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    if not isinstance(node, dict | list):
        return {prefix[:-1]: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {k: v for key, value in items for k, v in flatten(value, f"{prefix}{key}.").items()}
