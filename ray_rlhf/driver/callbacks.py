"""The user's callbacks, which follow a run in the driver and may stop it."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_rlhf.config.base import suggest
from ray_rlhf.config.settings import Config
from ray_rlhf.config.training import CallbackSettings
from ray_rlhf.config.user_code import import_callable, user_errors
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.records import Metrics, StepResult, is_evaluated
from ray_rlhf.core.storage import is_uri

_HOOKS = {"on_step": ("step", "metrics"), "on_eval": ("step", "metrics"), "on_end": ("run",)}


class Callback:
    """Define any of these methods. Subclassing is optional."""

    def on_step(self, step: int, metrics: Metrics) -> str | None:
        """After each step, from 1. Return "stop" to end the run with a result."""

    def on_eval(self, step: int, metrics: Metrics) -> str | None:
        """After each evaluation, including the one at step 0. It may also return "stop"."""

    def on_end(self, run: Path | str) -> None:
        """Once the result is written. `run` is the run's folder or its URI."""


def check_callbacks(config: Config) -> None:
    """Raise if a callback would never be called, or could not be. No constructor runs."""
    for settings in config.callbacks:
        given = _find(settings)
        kind = given if isinstance(given, type) else type(given)
        name = settings.path.rpartition(":")[2]
        hooks = [
            attribute
            for attribute in dir(given)
            if attribute.startswith("on_") and callable(getattr(given, attribute))
        ]
        if unknown := [hook for hook in hooks if hook not in _HOOKS]:
            hint = suggest(unknown[0], _HOOKS)
            raise InputError(f"callbacks: {name}.{unknown[0]} would never be called; {hint}")
        if all(getattr(kind, hook, None) is getattr(Callback, hook) for hook in hooks):
            raise InputError(f"callbacks: {name} has none of the methods {', '.join(_HOOKS)}")
        if given is kind:
            _check_call(kind, name, (), settings.args)
        for hook in hooks:
            unbound = given is kind and inspect.isfunction(inspect.getattr_static(kind, hook))
            names = ("self", *_HOOKS[hook]) if unbound else _HOOKS[hook]
            _check_call(getattr(given, hook), f"{name}.{hook}", names, {})


class Callbacks:
    """A run's callbacks. Each step goes in; `stop_at` and `error` say what should happen next."""

    def __init__(self, config: Config) -> None:
        self.own: list[tuple[str, Any]] = []
        for settings in config.callbacks:
            who, given = f"the callback {settings.path.rpartition(':')[2]}", _find(settings)
            with user_errors(who):
                self.own.append((who, given(**settings.args) if isinstance(given, type) else given))
        self.step = -1
        self.stop_at: int | None = None
        self.error: RunError | None = None  # it is raised once the step has been saved

    def after(self, result: StepResult) -> None:
        if result.step <= self.step:  # a step that is repeated after a restart
            return
        self.step = result.step
        hooks = ["on_step"] if self.step else []
        if is_evaluated(result.metrics):
            hooks.append("on_eval")
        try:
            for hook in hooks:
                if self._call(hook, self.step, dict(result.metrics)):
                    self.stop_at = self.step
        except RunError as error:
            self.error = error

    def end(self, uri: str) -> None:
        self._call("on_end", uri if is_uri(uri) else Path(uri))

    def _call(self, hook: str, *arguments: Any) -> bool:
        """Returns true if any callback asked to stop."""
        answers = []
        for who, callback in self.own:
            with user_errors(who, RunError):
                answers.append(hasattr(callback, hook) and getattr(callback, hook)(*arguments))
        return any(isinstance(answer, str) and answer == "stop" for answer in answers)


def _find(settings: CallbackSettings) -> Any:
    return import_callable(settings.path) if settings.function is None else settings.function


def _check_call(
    function: Callable[..., Any], name: str, names: tuple[str, ...], args: dict[str, Any]
) -> None:
    try:
        with suppress(ValueError):  # a built-in has no signature
            inspect.signature(function).bind(*names, **args)
    except TypeError as error:
        given = ", ".join([*names, *args])
        raise InputError(f"callbacks: {name} cannot be called with ({given}): {error}") from None
