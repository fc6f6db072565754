"""Importing modules: by name, in a hurry, or without one that they would bring along."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from inspect import getmembers, isclass
from typing import Any


def implementation(module: str, kind: type) -> Any:
    """The one subclass of `kind` that the module defines. So a new method is listed nowhere."""
    classes = (one for _, one in getmembers(import_module(module), isclass))
    (found,) = (one for one in classes if issubclass(one, kind) and one.__module__ == module)
    return found


@contextmanager
def hurried() -> Iterator[None]:
    """torch and transformers make many objects, which the collector would keep visiting."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """As if it were not installed, unless it has been imported already."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]
