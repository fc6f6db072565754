"""Checking a user's own algorithm: its class before training, and what its methods return."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

from torch import OutOfMemoryError, Tensor, is_grad_enabled

from ray_rlhf.algorithms.base import Algorithm, Loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.algorithms import Aggregation, CustomSettings, declared_by
from ray_rlhf.config.base import suggest
from ray_rlhf.config.user_code import import_callable, user_traceback
from ray_rlhf.core.errors import InputError, RunError


def custom_class(settings: CustomSettings) -> Any:
    """The class that the settings name. Raises if it lacks a method, or cannot take its `args`."""
    kind: Any = settings.function or import_callable(settings.path)
    declared = declared_by(kind, settings.path)
    if (rows := declared["trains_on"]) != settings.trains_on:
        raise InputError(
            f"algorithm.trains_on is {settings.trains_on}, but {kind.__name__} trains on {rows}"
        )
    if (critic := getattr(settings, "critic", None)) != declared.get("critic"):
        raise InputError(
            f"algorithm.critic is {critic or 'null'}, but {kind.__name__}.needs_critic is "
            f"{kind.needs_critic!r}"
        )
    base: Any = Algorithm if rows == "prompts" else OfflineAlgorithm
    if not issubclass(kind, base):
        raise InputError(
            f"{kind.__name__} trains on {rows}, so it should subclass ray_rlhf.{base.__name__}"
        )
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"algorithm.path: {kind.__name__} lacks the method `{missing[0]}`")
    for name in ("advantages", "loss", "aggregation") if base is Algorithm else ("loss",):
        _check_call(kind, name, base, {})
    if kind.__init__ is not base.__init__:
        _check_call(kind, "__init__", base, settings.args)
        return kind
    known = [name for name in dir(kind) if not hasattr(base, name) and name[0] != "_"]
    for name in settings.args.keys() - known:
        hint = suggest(name, known) if known else "give it a class attribute of that name"
        raise InputError(f"algorithm.args: {kind.__name__} has no '{name}'; {hint}")
    return kind


def check_instance(algorithm: Any) -> None:
    """Check a constructed algorithm. An online one's errors will show only the user's frames."""
    name = type(algorithm).__name__
    if not hasattr(algorithm, "settings"):
        raise InputError(f"{name}.__init__ should call super().__init__")
    if isinstance(algorithm, Algorithm):
        if (chosen := algorithm.aggregation()) not in get_args(Aggregation):
            known = ", ".join(get_args(Aggregation))
            raise InputError(f"{name}.aggregation should return one of {known}, not {chosen!r}")
        for method in ("advantages", "loss"):
            setattr(algorithm, method, _showing_errors(getattr(algorithm, method), name))


def checked_loss(returned: Any, count: int, unit: str, advice: str) -> Loss:
    """What a `loss` method returned, which should have one value for each of `count` units."""
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    if taken := loss.metrics.keys() & {"step", "loss"}:
        raise RunError(f"the algorithm's metric '{taken.pop()}' has the name of a built-in one")
    for name, values in ({"loss": loss.total} | loss.metrics).items():
        if not isinstance(values, Tensor) or values.shape != (count,):
            found = f"of shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise RunError(
                f"the algorithm's {name} should be a tensor with a value for each of the {count} "
                f"{unit}, but is {found:.80}. The learner takes the mean; {advice}"
            )
    if is_grad_enabled() and not loss.total.requires_grad:
        raise RunError("the algorithm's loss does not depend on the policy, so it has no gradient")
    return loss


def _showing_errors(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OutOfMemoryError:  # the run retries with smaller micro-batches
            raise
        except Exception as error:
            raise RunError(f"{name}.{method.__name__} raised:\n{user_traceback(error)}") from None

    return call


def _check_call(kind: type, method: str, base: type, args: dict[str, Any]) -> None:
    parameters = inspect.signature(getattr(base, method)).parameters
    names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    try:
        inspect.signature(getattr(kind, method)).bind(*names, **args)
    except TypeError as error:
        call = f"{kind.__name__}.{method} cannot be called with ({', '.join([*names, *args])})"
        raise InputError(f"{call}: {error}") from None
