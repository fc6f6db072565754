"""A config that is being converted from another trainer's."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ruamel.yaml import ScalarNode

from ray_rlhf.config.documents import Reader, read_document, to_yaml
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.syntax import Raw, set_value
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.redaction import HIDDEN

TO_FIX = "To fix: "
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}
_TEXT = re.compile(r".*(revision|name|dir|path|project|split|header|prefix|message|system)|dataset")
_SECRET = re.compile(r"env\..*|.*(hub_token|auth_token|api_key|secret|password|webhook_url)")


class _TheirReader(Reader):
    """The other trainers read YAML 1.1, with PyYAML: `no` is false, and a repeated key wins."""

    unique_keys = False

    def scalar(self, node: ScalarNode, dotted: str) -> Any:
        value = self.typed(node)
        if node.style or value is None:
            return value
        if _TEXT.fullmatch(dotted) and not isinstance(value, bool):
            return node.value
        if re.fullmatch(r"0[0-7]+", node.value):
            return int(node.value, 8)
        return _FLAGS.get(node.value.lower(), value)


def read_theirs(path: Path) -> Raw:
    return _TheirReader(path).settings(read_document(path))


class Draft:
    """Converters `take` their settings and `put` ours. What is not taken is listed at the end."""

    def __init__(self, theirs: Raw) -> None:
        self.theirs = dict(_dotted(theirs))
        # Each with the reason, if there is one.
        self.left = {key: "" for key, value in self.theirs.items() if value is not None}
        self.ours: Raw = {}
        self.notes: list[str] = []
        self.latest = ""
        self._names: dict[str, str] = {}

    def rename(self, names: dict[str, str]) -> None:
        """From now on, each of these TRL names stands for the file's own name for that setting."""
        self._names |= names

    def name(self, key: str) -> str:
        return self._names.get(key, key)

    def assume(self, **defaults: Any) -> None:
        """Give the settings that the file leaves out the values that they have in its trainer."""
        for key, value in defaults.items():
            if self.peek(key) is None:
                self.theirs[self.name(key)] = value

    def replace(self, key: str, value: Any) -> None:
        """Take a setting that another one overrules in its trainer, and give it this value."""
        self.take(key)
        self.theirs[self.name(key)] = value

    def peek(self, key: str, default: Any = None) -> Any:
        self.latest = self.name(key)
        return default if (value := self.theirs.get(self.latest)) in (None, "None") else value

    def take(self, key: str, default: Any = None) -> Any:
        self.left.pop(self.name(key), None)
        return self.peek(key, default)

    def take_if(self, key: str, *values: Any) -> bool:
        """Take the setting only if it has one of these values, which match our behaviour."""
        if found := self.peek(key) in values:
            self.take(key)
        return found

    def flag(self, key: str, default: bool = False) -> bool:
        return TypeAdapter(bool).validate_python(self.take(key, default))

    def names(self, key: str) -> list[str]:
        """A list, which may be written as text with commas or spaces."""
        given = self.take(key, [])
        return given.replace(",", " ").split() if isinstance(given, str) else list(given)

    def group(self, key: str) -> Raw:
        """Take all the settings under `key`, by their names within it."""
        prefix = f"{self.name(key)}."
        inside = [name for name in self.theirs if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.take(name) for name in inside}

    def leave(self, key: str, why: str) -> None:
        if self.peek(key) is not None:
            self.left[self.name(key)] = why

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            set_value(self.ours, key, value)

    def carry(self, names: dict[str, str]) -> None:
        for theirs, ours in names.items():
            self.put(ours, self.take(theirs))

    def to_fix(self, problem: str) -> None:
        """Say that the run would not start, or would not be the one that the file describes."""
        self.notes.append(TO_FIX + problem)

    def lack(self, keys: str = "", **neutral: Any) -> None:
        """Mark the settings that change what is learned, and that we have no counterpart for.

        Those in `keys` do nothing if they are false, zero or empty, and the others at the value
        that is given here.
        """
        for key in (*keys.split(), *neutral):
            prefix = f"{self.name(key)}."
            for name in [name for name in self.left if f"{name}.".startswith(prefix)]:
                value = self.take(name)
                has_effect = value not in (None, neutral[key]) if key in neutral else bool(value)
                if has_effect:
                    self.to_fix(f"{self._shown(name)} has no counterpart, so the run will differ.")

    def refuse(self, key: str, why: str) -> InputError:
        return InputError(f"{self._shown(self.name(key))} cannot be converted: {why}")

    def check(self, load: Callable[[Raw], object] = load_config, **stand_ins: Any) -> None:
        try:
            load(self.ours | stand_ins)
        except InputError as error:
            for line in str(error).splitlines():
                self.to_fix(line)

    def text(self, kind: str) -> str:
        notes = sorted(dict.fromkeys(self.notes), key=lambda note: not note.startswith(TO_FIX))
        left = [
            f"  {self._shown(key)} ({why})" if why else f"  {self._shown(key)}"
            for key, why in self.left.items()
        ]
        head = _comments([f"Converted from {kind}.", *notes])
        tail = _comments(["These have no counterpart:", *left]) if left else ""
        return head + to_yaml(self.ours) + tail

    def _shown(self, name: str) -> str:
        if name not in self.theirs:  # it is a group of settings
            return name
        value = HIDDEN if _SECRET.fullmatch(name) else json.dumps(self.theirs[name])
        return f"{name}: {value}"


def _comments(lines: list[str]) -> str:
    """YAML comments. Line breaks are escaped, so that no value can end its comment."""
    spelt = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return "".join(f"# {line}\n" for line in spelt)


def _dotted(node: Raw, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        elif value != {}:
            yield f"{prefix}{key}", value
