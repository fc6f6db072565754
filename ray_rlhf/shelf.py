"""What a process keeps from one trial of a sweep to the next, because it is slow to load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_shelves: list[dict[str, tuple[object, Any]]] = []


def start_keeping() -> None:
    """For the rest of this process."""
    _shelves[:] = _shelves or [{}]


@contextmanager
def keeping() -> Iterator[None]:
    _shelves.append({})
    try:
        yield
    finally:
        _shelves.pop()


def kept(slot: str, key: object, load: Callable[[], T]) -> T:
    """What `load` gave for this key. A slot holds one thing, and outside a sweep nothing."""
    shelf = _shelves[-1] if _shelves else {}
    if slot not in shelf or shelf[slot][0] != key:
        shelf.pop(slot, None)  # there may be no room for both
        shelf[slot] = key, load()
    return shelf[slot][1]
