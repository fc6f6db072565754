"""Fingerprints of the user's code: the files that settings name, and objects passed in memory."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ray_rlhf.config import user_modules
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.redaction import expand

_passed: list[tuple[object, str]] = []  # the objects of the current run, as they were at its start
_as_passed: dict[str, str] = {}  # the fingerprint in which a run left an object: the one before


@contextmanager
def code_frozen() -> Iterator[None]:
    """The block runs the code as it first reads it. What it does to an object is no change."""
    try:
        with user_modules.frozen():
            yield
    finally:
        while _passed:
            given, before = _passed.pop()
            _as_passed[value_fingerprint(given)] = before


def code_fingerprints(path: str, given: object | None) -> dict[str, str]:
    """By file, those of the code that `file.py:name` names, or that was `given` in its place."""
    found, sources = {}, [expand(path).rpartition(":")[0]]
    if given is not None:
        digest = (reader := _Reader()).digest(given)
        found["code"], sources = _as_passed.get(digest, digest), sorted(reader.modules)
        _passed.append((given, found["code"]))
    for source in sources:
        with suppress(FileNotFoundError):  # importing it will say so
            for name, module in user_modules.current().read(source).items():
                depth = name.count(".") + 1 + (module.path.name == "__init__.py")
                found["/".join(module.path.parts[-depth:])] = fingerprint([module.source])
    return found


def value_fingerprint(value: object) -> str:
    return _Reader().digest(value)


class _Reader:
    """Hashes a value in the same way in every process.

    The user's function counts by its bytecode and by the values that it refers to, and the user's
    object by its class and attributes. A library's counts by its `repr`, or else by its type.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()  # those that a worker imports to rebuild the value
        self.seen: dict[int, tuple[object, str]] = {}  # it holds each, so that no id is reused

    def digest(self, value: Any) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return fingerprint([ascii(value).encode()])
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "a cycle"
            try:
                parts = [self.digest(part).encode() for part in self._parts(value)]
            except Exception:  # the object's own code raised, or it is nested too deeply
                parts = [type(value).__qualname__.encode()]
            self.seen[id(value)] = value, fingerprint(parts)
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case list() | tuple():
                return ["list", *value]
            case set() | frozenset():
                return ["set", *sorted(_Reader().digest(member) for member in value)]
            case dict():
                return ["dict", *value.items()]
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case FunctionType():
                return self._function(value)
            case type():
                return self._class(value)
        if _is_users(type(value).__module__):
            return [type(value), object.__getstate__(value)]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # as by `functools.cache`
            return [wrapped]
        if hasattr(value, "__array_interface__"):  # a NumPy array or an image
            return [value.tolist() if getattr(value, "dtype", "") == "O" else value.tobytes()]
        if isinstance(value, Mapping):
            return list(value.items())
        shown = repr(value)
        return [type(value).__qualname__ if " at 0x" in shown else shown]

    def _function(self, function: FunctionType) -> list[Any]:
        if not _is_users(function.__globals__.get("__name__", "")):
            return [function.__qualname__, vars(function).get("__wrapped__")]
        self._note_module(function)
        steps = list(_instructions(function.__code__))
        self.modules.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
        names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        used = [function.__globals__.get(name) for name in names]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]

    def _class(self, kind: type) -> list[Any]:
        if not _is_users(kind.__module__):
            return [kind.__qualname__]
        self._note_module(kind)
        own = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [kind.__bases__, own]

    def _note_module(self, code: FunctionType | type) -> None:
        """A lambda, a local function and a script's own are sent whole, so no file matters."""
        if "<" not in code.__qualname__:
            self.modules.add(code.__module__)


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if file and module != "__main__":
        return not user_modules.is_library(Path(file))
    return module.partition(".")[0] not in sys.stdlib_module_names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
