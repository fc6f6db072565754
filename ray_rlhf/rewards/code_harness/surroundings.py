"""What a test changes in its process and expects the solution to notice, such as a patch."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

_MISSING = object()


def _set_environment(items: Any) -> None:
    os.environ.clear()
    os.environ.update(items)


def _set_arguments(arguments: Any) -> None:
    sys.argv = list(arguments)


def _numpy_state() -> Any:
    name, keys, *rest = __import__("numpy").random.get_state()
    return name, tuple(keys.tolist()), *rest


# State that either process may change: how to read it, and how to set it.
_STATES: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "environment": (lambda: tuple(os.environ.items()), _set_environment),
    "folder": (os.getcwd, os.chdir),
    "arguments": (lambda: tuple(sys.argv), _set_arguments),
    "random": (lambda: _random().getstate(), lambda to: _random().setstate(to)),
    "numpy.random": (_numpy_state, lambda to: __import__("numpy").random.set_state(to)),
}


def _random() -> Any:
    return __import__("random")


class Surroundings:
    """Each message carries what has changed since the last. Only the tests' end has patches."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {}
        self.patchable: dict[str, tuple[Any, str, Any]] = {}  # the owner, its name, the original
        self.patches: dict[str, Any] = {}
        self.accepts_patches = False

    def watch(self, states: Sequence[str], targets: Sequence[str]) -> None:
        self.states = {name: self.states.get(name) for name in states}
        for target in targets:
            with suppress(AttributeError, TypeError):  # a part of a mock, or the test's own error
                self.patches.setdefault(target, self._original(target)[2])

    def changes(self) -> tuple[Any, ...]:
        found: list[Any] = []
        for name, known in self.states.items():
            try:
                now = _STATES[name][0]()
            except FileNotFoundError:  # the current folder was deleted
                continue
            if now != known:
                self.states[name] = now
                found.append(("state", name, now))
        for target, known in self.patches.items():
            owner, name, original = self.patchable[target]
            if (now := vars(owner).get(name, _MISSING)) is not known:
                self.patches[target] = now
                found.append(
                    ("restore", target, None) if now is original else ("patch", target, now)
                )
        return tuple(found)

    def apply(self, changes: Any) -> None:
        for kind, name, value in changes:
            if kind == "state" and (name in self.states or self.accepts_patches):
                _STATES[name][1](value)
                self.states[name] = value
            elif self.accepts_patches:
                owner, attribute, original = self._original(name)
                if kind == "patch" or original is not _MISSING:
                    setattr(owner, attribute, value if kind == "patch" else original)
                else:
                    delattr(owner, attribute)

    def _original(self, target: str) -> tuple[Any, str, Any]:
        if target not in self.patchable:
            path, _, name = target.rpartition(".")
            owner = sys.modules.get(path) or __import__("pkgutil").resolve_name(path)
            self.patchable[target] = owner, name, vars(owner).get(name, _MISSING)
        return self.patchable[target]


def forward_warnings(warn: Callable[[Any], None]) -> None:
    import warnings

    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_, **__: warn(message)


def forward_logs(log: Callable[[str, int, str], None]) -> None:
    import logging

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log(record.name, record.levelno, record.getMessage())

    logging.basicConfig(level=logging.DEBUG, handlers=[Forwarder()], force=True)


def warn_here(message: Any) -> None:
    __import__("warnings").warn(message)


def log_here(name: str, level: int, message: str) -> None:
    __import__("logging").getLogger(name).log(level, "%s", message)
