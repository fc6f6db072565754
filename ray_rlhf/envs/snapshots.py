"""Copying an environment from its worker process to the rewards, which run in the scorer."""

import sys
from contextlib import suppress
from typing import Any

import cloudpickle

_LARGEST_BYTES = 2**20  # of one attribute


def snapshot(environment: object) -> dict[str, Any]:
    """An attribute that is too large or cannot be copied, such as a connection, is left out."""
    attributes = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(Exception):
            if len(copy := cloudpickle.dumps(value)) <= _LARGEST_BYTES:
                attributes[name] = copy
    return {"module": type(environment).__module__, "attributes": attributes}


def restore(kind: type, state: dict[str, Any] | None) -> Any:
    """An instance whose methods and properties work on the copied attributes."""
    instance: Any = object.__new__(kind)
    if state and kind.__module__ in sys.modules:
        # A file's module is named after its path, which may differ between two nodes.
        sys.modules.setdefault(state["module"], sys.modules[kind.__module__])
    for name, copy in state["attributes"].items() if state else ():
        with suppress(Exception):
            vars(instance)[name] = cloudpickle.loads(copy)
    return instance
