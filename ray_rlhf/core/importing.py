"""Helpers for importing modules."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from inspect import getmembers, isclass
from typing import Any

from ray_rlhf.core.waiting import waiting


def find_subclass(module: str, kind: type) -> Any:
    """The one subclass of `kind` that the module defines, so that algorithms need no registry."""
    classes = (member for _, member in getmembers(import_module(module), isclass))
    (found,) = (
        member for member in classes if issubclass(member, kind) and member.__module__ == module
    )
    return found


@contextmanager
def gc_paused() -> Iterator[None]:
    """Importing torch and transformers is faster while the garbage collector is off."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def import_libraries() -> None:
    """Import torch and transformers. That always takes seconds, so it is announced first."""
    if "transformers.modeling_utils" not in sys.modules:
        with waiting("Importing torch and transformers", at_once=True), gc_paused():
            import_module("torch")
            import_module("transformers.modeling_utils")


@contextmanager
def hide_module(module: str) -> Iterator[None]:
    """In the block, importing the module fails, unless it has been imported already."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]
