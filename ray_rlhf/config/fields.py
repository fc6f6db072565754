"""Looking up a setting by its dotted name: its types, and the annotations of `marks.py`."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel

from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.settings import Config

STAGE_PREFIX = re.compile(r"^stages\.[^.]+\.")
_AROUND = re.compile(rf"{STAGE_PREFIX.pattern}|^(base|settings|space)\.|\.choice\.\d+")
# A run's record knows a reward that only evaluates by its id, and not by its number.
_BY_ID = re.compile(r"^rewards\.\(.*?\)(?=\.)")


class Declaration(NamedTuple):
    """What the settings classes say of a name, over all the members of any union."""

    types: set[Any]  # `Any` for a name of the user's own; none for one that no class has
    own: list[Any]  # its annotations
    inherited: list[Any]  # those of its sections, from the outermost, and then its own


@lru_cache(maxsize=4096)
def declaration(dotted: str) -> Declaration:
    keys = _BY_ID.sub("rewards.0", dotted).split(".")
    found = sorted(_walk(Config, keys), key=lambda entry: -entry[0])
    marks = [(left, item) for left, item in found if isinstance(item, Mark | Effect)]
    return Declaration(
        {item for _, item in found if not isinstance(item, Mark | Effect)},
        [mark for left, mark in marks if not left],
        [mark for _, mark in marks],
    )


def has_mark(dotted: str, *marks: Mark) -> bool:
    """Whether the setting itself has any of these."""
    return any(mark in declaration(dotted).own for mark in marks)


def is_under(dotted: str, mark: Mark) -> bool:
    """Whether the setting, or a section that holds it, has the mark."""
    return mark in declaration(dotted).inherited


def declared_effect(dotted: str) -> Effect | None:
    marks = reversed(declaration(dotted).inherited)
    return next((mark for mark in marks if isinstance(mark, Effect)), None)


def name_in_run(dotted: str) -> str:
    """The name without what a pipeline or a sweep puts around that of a run's setting."""
    return _AROUND.sub("", dotted)


def flatten(node: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    if not isinstance(node, dict | list):
        return {prefix[:-1]: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {k: v for key, value in items for k, v in flatten(value, f"{prefix}{key}.").items()}


def settings_but(config: Config, names: Iterable[str]) -> dict[str, Any]:
    """By their dotted names, without these settings and sections."""
    prefixes, settings = tuple(f"{name}." for name in names), config.model_dump(mode="json")
    return {k: value for k, value in flatten(settings).items() if not f"{k}.".startswith(prefixes)}


def _walk(annotation: Any, keys: list[str]) -> Iterator[tuple[int, Any]]:
    """Each mark on the way to `keys` and each type at its end, with the number of keys left."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _marks(arguments[1:], len(keys))
        yield from _walk(arguments[0], keys)
    elif origin in (Union, UnionType):
        for member in arguments:
            yield from _walk(member, keys)
    elif annotation is Any or not keys:
        yield 0, origin or annotation
    elif origin is list and not keys[0].isdecimal():  # a single item may stand for its list
        yield from _walk(arguments[0], keys)
    elif origin in (list, dict):
        yield from _walk(arguments[-1], keys[1:])
    elif field := getattr(annotation, "model_fields", {}).get(keys[0]):
        for base in annotation.__mro__:
            if issubclass(base, BaseModel) and keys[0] in base.model_fields:
                yield from _marks(base.model_fields[keys[0]].metadata, len(keys) - 1)
        yield from _walk(field.annotation, keys[1:])


def _marks(metadata: Any, left: int) -> list[tuple[int, Any]]:
    return [(left, item) for item in metadata if isinstance(item, Mark | Effect)]
