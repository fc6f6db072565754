"""An environment's attributes as plain data, for rewards that run in another process."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

_MOST_VALUES = 20_000  # in one attribute


def snapshot(environment: object) -> dict[str, Any]:
    """An attribute that is too large, or that refers to itself, is left out."""
    found = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(StopIteration, RecursionError):
            found[name] = _plain(value, iter(range(_MOST_VALUES)))
    return found


def restore(kind: type, attributes: dict[str, Any]) -> Any:
    """An instance whose methods and properties work on the copied attributes."""
    instance: Any = object.__new__(kind)
    if attributes:
        vars(instance).update(attributes)
    return instance


def _plain(value: Any, budget: Iterator[int]) -> Any:
    """Any other object becomes a namespace of its public attributes."""
    next(budget)
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, Enum):
        return _plain(value.value, budget)
    if isinstance(value, Mapping):
        return {_key(key, budget): _plain(one, budget) for key, one in value.items()}
    if isinstance(value, set | frozenset):
        return {_key(one, budget) for one in value}
    if isinstance(value, list | tuple | deque):
        items = [_plain(one, budget) for one in value]
        return tuple(items) if isinstance(value, tuple) else items
    if inspect.ismodule(value) or callable(value):
        return SimpleNamespace()
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), budget)
    if not hasattr(value, "__dict__"):
        return str(value)
    public = {name: one for name, one in vars(value).items() if name[0] != "_"}
    return SimpleNamespace(**_plain(public, budget))


def _key(value: Any, budget: Iterator[int]) -> Any:
    plain = _plain(value, budget)
    return plain if plain.__hash__ else str(value)
