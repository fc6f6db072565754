"""An algorithm's own attributes: set from `args`, and saved in checkpoints."""

import json
from collections import deque
from contextlib import suppress
from copy import deepcopy
from inspect import getattr_static, isroutine
from typing import Any

from torch import Tensor

from ray_rlhf.core import notices

_FROM_THE_LEARNER = ("settings", "model", "forward", "_initial")
_MUTABLE = (Tensor, list, dict, set, deque)


class Stateful:
    """Each keyword argument replaces the class attribute of its name."""

    state_name = "algorithm"  # the prefix of `state_dict`'s names in a checkpoint

    def __init__(self, **args: Any) -> None:
        # Copied, so that a change in place is saved, and does not reach a sweep's next trial.
        shared = {name: getattr_static(self, name) for name in dir(type(self)) if name[:2] != "__"}
        for name, value in (shared | args).items():
            if isinstance(value, _MUTABLE) or name in args:
                setattr(self, name, deepcopy(value) if isinstance(value, _MUTABLE) else value)

    def mark_initial(self) -> None:
        """Called after the constructor. Attributes that stay as they are now are not state."""
        self._initial = {name: repr(value) for name, value in self._own().items()}

    def state_dict(self) -> dict[str, Any]:
        """What is needed to resume: tensors, and values that JSON can hold.

        By default these are the instance's attributes.
        """
        state = {}
        for name, value in self._own().items():
            changed = repr(value) != self._initial.get(name)
            if isinstance(value, Tensor) or (changed and _is_json(value)):
                state[name] = value
            elif changed or not (_is_json(value) or isinstance(value, tuple | list | set | dict)):
                notices.post(
                    f"{type(self).__name__}.{name} is neither a tensor nor JSON, so checkpoints "
                    "lack it; define state_dict and load_state_dict if it changes during the run"
                )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`. Tensors arrive on the CPU."""
        for name, value in state.items():
            own = getattr(self, name, None)
            if isinstance(own, dict) and isinstance(value, dict):  # it may be a defaultdict
                own.clear()
                own.update(value)
            else:
                setattr(self, name, value.to(own.device) if isinstance(own, Tensor) else value)

    def _own(self) -> dict[str, Any]:
        attributes = vars(self).items()
        return {k: v for k, v in attributes if k not in _FROM_THE_LEARNER and not isroutine(v)}


def _is_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return isinstance(value, float) or json.loads(json.dumps(value)) == value
    return False
