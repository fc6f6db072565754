"""Checking a user's own algorithm: its class before training, and what its methods return."""

import inspect
from typing import Any

from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.algorithms import CustomSettings, rows_needed
from ray_rlhf.config.base import suggest
from ray_rlhf.config.user_code import import_callable
from ray_rlhf.errors import InputError, RunError


def custom_class(settings: CustomSettings) -> Any:
    """The class that the settings name. Raises if it lacks a method, or cannot take its `args`."""
    kind: Any = settings.function or import_callable(settings.path)
    if (rows := rows_needed(kind, settings.path)) != settings.trains_on:
        raise InputError(
            f"algorithm.trains_on is {settings.trains_on}, but {kind.__name__} trains on {rows}"
        )
    base: Any = Algorithm if rows == "prompts" else OfflineAlgorithm
    if not issubclass(kind, base):
        raise InputError(
            f"{kind.__name__} trains on {rows}, so it should subclass ray_rlhf.{base.__name__}"
        )
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"algorithm.path: {kind.__name__} lacks the method `{missing[0]}`")
    for name in ("advantages", "loss") if base is Algorithm else ("loss",):
        _check_call(kind, name, base, {})
    if kind.__init__ is not base.__init__:
        _check_call(kind, "__init__", base, settings.args)
        return kind
    known = [name for name in dir(kind) if not hasattr(base, name) and name[0] != "_"]
    for name in settings.args.keys() - known:
        hint = suggest(name, known) if known else "give it a class attribute of that name"
        raise InputError(f"algorithm.args: {kind.__name__} has no '{name}'; {hint}")
    return kind


def checked_loss(returned: Any, count: int, unit: str, advice: str) -> Loss:
    """What a `loss` method returned, which should have one value for each of `count` units."""
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    for name, values in ({"loss": loss.total} | loss.metrics).items():
        if not isinstance(values, Tensor) or values.shape != (count,):
            found = f"of shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise RunError(
                f"the algorithm's {name} should be a tensor with a value for each of the {count} "
                f"{unit}, but is {found:.80}. The learner takes the mean; {advice}"
            )
    return loss


def _check_call(kind: type, method: str, base: type, args: dict[str, Any]) -> None:
    parameters = inspect.signature(getattr(base, method)).parameters
    names = [name for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD]
    try:
        inspect.signature(getattr(kind, method)).bind(*names, **args)
    except TypeError as error:
        call = f"{kind.__name__}.{method} cannot be called with ({', '.join([*names, *args])})"
        raise InputError(f"{call}: {error}") from None
