"""Finding a method by the name of its module, so that a new one is listed nowhere."""

from importlib import import_module
from inspect import getmembers, isclass
from typing import Any


def implementation(module: str, kind: type) -> Any:
    """The one subclass of `kind` that the module defines."""
    classes = (one for _, one in getmembers(import_module(module), isclass))
    (found,) = (one for one in classes if issubclass(one, kind) and one.__module__ == module)
    return found
