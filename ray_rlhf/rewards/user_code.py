"""Importing a user's reward, and showing its errors with only the user's own stack frames."""

import asyncio
import concurrent
import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ray_rlhf.config.base import suggest
from ray_rlhf.config.rewards import FunctionReward
from ray_rlhf.errors import InputError, RewardError, RunError

_NOT_THE_USERS = (
    "<frozen",
    f"{Path(__file__).parent.parent}/",
    *(f"{package.__path__[0]}/" for package in (asyncio, concurrent, importlib)),
)


@contextmanager
def user_errors(reward_id: str | None) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        raise RewardError(f"the reward '{reward_id}' raised:\n{user_traceback(error)}") from None


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith(_NOT_THE_USERS)]
    return "".join(report.format()).rstrip()


def find_callable(settings: FunctionReward) -> Callable[..., Any]:
    if settings.function:
        return settings.function
    source, _, name = settings.path.rpartition(":")
    with user_errors(settings.id):
        module = _from_file(Path(source)) if source.endswith(".py") else _from_package(source)
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        hint = f"; {suggest(name, known)}" if known else ""
        raise InputError(f"{source} has no function or class '{name}'{hint}")
    return found


def _from_file(path: Path) -> ModuleType:
    name = f"ray_rlhf_reward_{zlib.crc32(bytes(path) + path.read_bytes())}"
    if name not in sys.modules:  # several rewards may share a file, and what it loads
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _from_package(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as under `python -m`
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name}; a file's name ends in .py") from None
        raise
