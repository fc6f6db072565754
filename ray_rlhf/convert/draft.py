"""A config that is being converted from another trainer's."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.syntax import Raw, set_value
from ray_rlhf.errors import InputError


class Draft:
    """Converters `take` their settings and `put` ours. What is not taken is listed at the end."""

    def __init__(self, theirs: Raw) -> None:
        self.theirs = dict(_dotted(theirs))
        self.left = dict.fromkeys(self.theirs, "")  # each with the reason, if there is one
        self.ours: Raw = {}
        self.notes: list[str] = []
        self.latest = ""

    def peek(self, key: str, default: Any = None) -> Any:
        self.latest = key
        return default if (value := self.theirs.get(key)) in (None, "None") else value

    def take(self, key: str, default: Any = None) -> Any:
        self.left.pop(key, None)
        return self.peek(key, default)

    def take_if(self, key: str, *values: Any) -> bool:
        """Take the setting only if it has one of these values, which match our behaviour."""
        if found := self.peek(key) in values:
            self.take(key)
        return found

    def leave(self, key: str, why: str) -> None:
        if key in self.theirs:
            self.left[key] = why

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            set_value(self.ours, key, value)

    def carry(self, names: dict[str, str]) -> None:
        for theirs, ours in names.items():
            self.put(ours, self.take(theirs))

    def check(self, load: Callable[[Raw], object] = load_config, **stand_ins: Any) -> None:
        try:
            load(self.ours | stand_ins)
        except InputError as error:
            self.notes += [f"To fix: {line}" for line in str(error).splitlines()]

    def text(self, kind: str) -> str:
        head = [f"Converted from {kind}.", *self.notes]
        left = [
            f"  {key}: {json.dumps(self.theirs[key], default=str)}" + f" ({why})" * bool(why)
            for key, why in self.left.items()
        ]
        body = yaml.safe_dump(self.ours, sort_keys=False, allow_unicode=True)
        return (
            _comments(head) + body + _comments(["These have no counterpart:", *left] * bool(left))
        )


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
