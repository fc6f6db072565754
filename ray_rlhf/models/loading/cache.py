"""The model cache: what a process has loaded, for reuse by the next trial of a sweep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_caches: list[dict[str, tuple[object, Any]]] = []


def enable() -> None:
    """Cache models for the rest of this process."""
    _caches[:] = _caches or [{}]


@contextmanager
def enabled() -> Iterator[None]:
    _caches.append({})
    try:
        yield
    finally:
        _caches.pop()


def load_cached(slot: str, key: object, load: Callable[[], T]) -> T:
    """Call `load`, unless the cache is enabled and this slot holds the result for the same key."""
    cache = _caches[-1] if _caches else {}
    if slot not in cache or cache[slot][0] != key:
        cache.pop(slot, None)  # first, since there may be no room for both
        cache[slot] = key, load()
    return cache[slot][1]
