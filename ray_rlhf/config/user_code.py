"""Importing the user's code that a setting names, and showing errors with only its own frames."""

import asyncio
import concurrent
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Self

from pydantic import AfterValidator, PrivateAttr

from ray_rlhf.config import user_modules
from ray_rlhf.config.base import Settings, Text, suggest
from ray_rlhf.config.marks import Mark
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.redaction import expand, scrub

_NOT_THE_USERS = (
    "<frozen",
    "<string>",
    f"{Path(__file__).parent.parent}/",
    *(f"{package.__path__[0]}/" for package in (asyncio, concurrent, importlib)),
)


def _names_code(path: str) -> str:
    if not re.fullmatch(r".+:\w+", path):
        raise ValueError(f"should be file.py:name or package.module:name, not '{path}'")
    return path


CodePath = Annotated[Text, AfterValidator(_names_code), Mark.CODE]
Arguments = Annotated[dict[str, Any], Mark.SECRET_BY_NAME, Mark.SECRET_IN_TEXT]


class UserCode(Settings):
    """Settings whose `path` names a function or a class. It may be held in memory instead."""

    _function: Callable[..., Any] | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, function: Callable[..., Any], **settings: Any) -> Self:
        """Settings for a callable in memory; `path` then only records its name."""
        own = cls.model_validate(settings | {"path": path_of(function)})
        own._function = function
        return own

    @property
    def function(self) -> Callable[..., Any] | None:
        return self._function


def path_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"{getattr(function, '__module__', 'memory')}:{name}"


@contextmanager
def user_errors(who: str, kind: type[RunError] = InputError) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{who} raised:\n{user_traceback(error)}") from None


def is_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS)


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if is_users(f.filename)]
    return scrub("".join(report.format()).rstrip())


def import_callable(path: str, kind: type[RunError] = InputError, who: str = "") -> Any:
    """What `file.py:name` or `package.module:name` names."""
    source, _, name = expand(path).rpartition(":")
    is_read = source in user_modules.current().imports
    if source.endswith(".py") and not is_read and not Path(source).is_file():
        raise InputError(f"{source} does not exist")
    if source == "__main__" and not hasattr(sys.modules[source], name):
        raise InputError(f"'{name}' was passed in memory; give its `path` as file.py:{name}")
    with user_errors(who or source, kind):
        module = _imported(source)
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        hint = f"; {suggest(name, known)}" if known else ""
        raise InputError(f"{source} has no function or class '{name}'{hint}")
    return found


def _imported(source: str) -> ModuleType:
    """Several settings may share a file, and what it loads."""
    name = user_modules.module_name(source)
    # For what it imports from beside itself, or as under `python -m`.
    user_modules.make_importable(Path(source).parent if source.endswith(".py") else Path.cwd())
    try:
        with user_modules.frozen() as snapshot:
            snapshot.read(source)
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name}; a file's name ends in .py") from None
        raise
