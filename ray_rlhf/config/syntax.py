"""Reading settings, from YAML and from `dotted.key=value` overrides, into plain dictionaries."""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from types import NoneType
from typing import Any

from ruamel.yaml import ScalarNode

from ray_rlhf.config import migrations
from ray_rlhf.config.documents import Reader, read_document
from ray_rlhf.config.fields import declaration, has_mark, name_in_run
from ray_rlhf.config.marks import Mark
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import CONFIG_SIZE, NESTING

Raw = dict[str, Any]

# Pairs of settings that exclude each other. Setting one removes the other.
ALTERNATIVES = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "data.eval": "eval_fraction",
    "data.eval_fraction": "eval",
}


class _SettingsReader(Reader):
    """A setting that is text takes the scalar as it is spelt, so `1.10` does not become `1.1`."""

    def scalar(self, node: ScalarNode, dotted: str) -> Any:
        name = name_in_run(dotted)
        if name == "lora" and not node.value and not node.style:
            return {}  # its lines are all commented out. Only `lora: null` turns LoRA off
        types = declaration(name).types
        if str not in types and not has_mark(name, Mark.SHORT_FOR_PATH):
            return self.typed(node)
        if str(node.tag).endswith(":null"):
            return None
        if node.value.lower() == "false" and NoneType in types:
            return self.typed(node)  # it may mean "none", so it is refused unless it is quoted
        return node.value

    def key(self, node: ScalarNode, parent: str) -> Any:
        is_users = Any in declaration(name_in_run(parent)).types
        return self.typed(node) if is_users else node.value


class _StoredReader(_SettingsReader):
    def typed(self, node: ScalarNode) -> Any:
        return migrations.yaml_1_1_scalar(node.value, super().typed(node))


def read_yaml(path: Path) -> Raw:
    return read_settings(read_document(path), path)


def read_settings(content: bytes, origin: object) -> Raw:
    """The file of a run, a pipeline or a sweep."""
    return deepcopy(_parsed(content, str(origin)))


@lru_cache(maxsize=8)
def _parsed(content: bytes, origin: str) -> Raw:
    """Parsing is slow, and opening a run reads its config.yaml several times."""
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
    if has_mark(dotted.removeprefix("settings."), Mark.VERBATIM) and text not in ("", "null"):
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
        name = ".".join(keys[: depth + 1])
        if node[slot] is None:
            node[slot] = [] if keys[depth + 1].isdecimal() else {}
        elif node[slot] == "auto":
            node[slot] = {}
        elif isinstance(node[slot], str) and has_mark(name, Mark.SHORT_FOR_PATH):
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
