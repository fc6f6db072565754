"""Reading YAML, and `dotted.key=value` overrides, into plain dictionaries."""

import re
from pathlib import Path
from typing import Any

import yaml

from ray_rlhf.errors import InputError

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


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: 1e-4 is a number, `no` and dates are text, keys are unique."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if not entry[0].endswith((":bool", ":timestamp"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: set[str] = set()
        for key, value in node.value:
            if key.value == "lora" and value.value == "" and value.tag.endswith(":null"):
                # A section whose lines are all commented out. Only `lora: null` turns LoRA off.
                node.value[len(seen)] = key, yaml.MappingNode("tag:yaml.org,2002:map", [])
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:bool", re.compile(r"(true|false)$", re.IGNORECASE), "tTfF"
)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)
# trlx dumps an optimiser's betas as a tuple. No other Python object is loaded.
_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"]
)


def _parse(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not UTF-8 text") from None


def read_yaml(path: Path) -> Raw:
    raw = _parse(path.read_bytes(), path)
    if raw is None:
        raise InputError(f"{path} is empty")
    if not isinstance(raw, dict):
        raise InputError(f"{path} should hold settings, as `key: value` lines")
    return raw


def apply_override(raw: Raw, override: str) -> None:
    set_value(raw, *read_override(override))


def read_override(override: str) -> tuple[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"'{override}' is not an override; write dotted.key=value")
    as_typed = _TEXT_KEYS.fullmatch(dotted) and text not in ("", "null")
    return dotted, text if as_typed else _parse(text, f"the override {dotted}")


def set_value(raw: Raw, dotted: str, value: Any) -> None:
    keys = dotted.split(".")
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
