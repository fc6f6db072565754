"""Stand-ins for the other process's objects and classes, and what may be asked of the real ones.

An object of the solution's never decides a comparison with the tests' data.
Its own data is fetched and compared here, and if it has none, the two are unequal.
"""

import operator
import os
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from ray_rlhf.rewards.code_harness.values import plain_value


def _dunders(names: str) -> list[str]:
    return [f"__{name}__" for name in names.split()]


_COMPARISONS = _dunders("eq ne lt le gt ge")
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_ARITHMETIC = [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
_ARITHMETIC += _dunders("neg pos invert abs round")
_TO_NUMBER = _dunders("bool int float complex index floor ceil trunc")
_OTHER = _dunders(
    "call repr str format bytes fspath hash len iter next reversed contains getitem setitem "
    "delitem enter exit aiter anext aenter aexit await divmod"
)
SPECIAL_METHODS = (*_COMPARISONS, *_ARITHMETIC, *_TO_NUMBER, *_OTHER)
_PUBLIC = {*_dunders("name qualname doc module"), "_fields", "_asdict", "_replace"}
_differences: set[int] = set()  # the ids of proxies that came of subtracting a test's data


def special_methods(kind: type) -> list[str]:
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        found.update(vars(base))
    return [name for name in SPECIAL_METHODS if found.get(name) is not None]


def is_proxy(value: Any) -> bool:
    return isinstance(type(value), ProxyClass)


def _ask(target: Any, operation: str, *arguments: Any) -> Any:
    kind = target if isinstance(target, ProxyClass) else type(target)
    return kind._bridge_.request(operation, target, *arguments)


class _Attributes:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would read memory at an address that it was given
            raise AttributeError(name)
        return _ask(self, "getattr", name)


class ProxyClass(_Attributes, type):
    """The type of a class that stands for one in the other process."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return _ask(cls, "call", args, tuple(kwargs.items()))

    def __setattr__(cls, name: str, value: Any) -> None:
        _ask(cls, "setattr", name, value)

    def __delattr__(cls, name: str) -> None:
        _ask(cls, "delattr", name)

    def __bool__(cls) -> bool:
        return True

    def __iter__(cls) -> Any:
        return _ask(cls, "special", "__iter__")

    def __len__(cls) -> int:
        return _ask(cls, "special", "__len__")

    def __getitem__(cls, key: Any) -> Any:
        return _ask(cls, "special", "__getitem__", key)


def proxy_class(
    bridge: Any, name: str, bases: list[type], methods: list[str], plain: type | None
) -> type:
    """A class with the special methods that the real one has. Its instances hold nothing."""
    members: dict[str, Any] = {"_bridge_": bridge, "__slots__": ()}
    members["__getattr__"] = _Attributes.__getattr__
    if any(issubclass(base, BaseException) for base in bases):
        members["__str__"] = _method("__str__", bridge.guarded)
        return ProxyClass(name, tuple(bases), members)
    members |= {own: _method(own, bridge.guarded) for own in SPECIAL_METHODS if own in methods}
    members |= {
        "__setattr__": lambda self, name, value: _ask(self, "setattr", name, value),
        "__delattr__": lambda self, name: _ask(self, "delattr", name),
        "__copy__": lambda self: _ask(self, "copy", False),
        "__deepcopy__": lambda self, memo: _ask(self, "copy", True),
        "__doc__": property(lambda self: _ask(self, "getattr", "__doc__")),
    }
    if plain:  # so that a named tuple is an instance of tuple
        members["__class__"] = property(lambda self: plain)
    if name == "function":
        members["__get__"] = lambda self, of, _=None: self if of is None else MethodType(self, of)
    return ProxyClass(name, tuple(base for base in bases if isinstance(base, ProxyClass)), members)


def _method(name: str, guarded: bool) -> Callable[..., Any]:
    if name == "__call__":
        return lambda self, /, *args, **kwargs: _ask(self, "call", args, tuple(kwargs.items()))
    if name == "__await__":
        return lambda self: awaited(self).__await__()
    if guarded and name in _COMPARISONS:
        return lambda self, other: _compare(self, name, other)
    if guarded and name == "__contains__":
        return _contains
    if guarded and (name in _ARITHMETIC or name in _TO_NUMBER):
        return lambda self, *others: _calculate(self, name, *others)
    if guarded and name in ("__exit__", "__aexit__"):
        return lambda self, *raised: _leave(self, name, *raised)
    return lambda self, *arguments: _ask(self, "special", name, *arguments)


async def awaited(proxy: Any) -> Any:
    return _ask(proxy, "await")


def _compare(proxy: Any, name: str, other: Any) -> Any:
    if not is_proxy(other):
        data = _data_of(proxy)
        return data if data is NotImplemented else getattr(operator, name)(data, other)
    if name in ("__eq__", "__ne__") and proxy is not other and _accepts(proxy, "__eq__", object()):
        return name == "__ne__"
    return _ask(proxy, "special", name, other)


def _contains(proxy: Any, item: Any) -> bool:
    if (data := _data_of(proxy)) is not NotImplemented:
        return item in data
    stranger = os.urandom(16).hex() if isinstance(item, str) else object()
    found = _ask(proxy, "special", "__contains__", item)
    return bool(found) and not _accepts(proxy, "__contains__", stranger)


def _data_of(proxy: Any) -> Any:
    data = NotImplemented if id(proxy) in _differences else _ask(proxy, "plain")
    return NotImplemented if is_proxy(data) else data


def _accepts(proxy: Any, name: str, stranger: Any) -> bool:
    """Whether it says yes to a value that no honest object equals or contains."""
    try:
        answer = _ask(proxy, "special", name, stranger)
    except Exception:  # as when it reads an attribute of the other
        return False
    return answer is not NotImplemented and bool(answer)


def _calculate(proxy: Any, name: str, *others: Any) -> Any:
    """`abs(result - 0.5) < 1e-6` is a comparison too, so such a difference never gives data."""
    subtracts = name in ("__sub__", "__rsub__", "__isub__") and not is_proxy(others[0])
    if subtracts and (data := _data_of(proxy)) is not NotImplemented:
        return others[0] - data if name == "__rsub__" else data - others[0]
    result = _ask(proxy, "special", name, *others)
    if result is NotImplemented or not (subtracts or id(proxy) in _differences):
        return result
    if not is_proxy(result):
        raise TypeError(f"a {type(proxy).__name__} is not a number")
    _differences.add(id(result))
    return result


def _leave(proxy: Any, name: str, kind: Any, error: Any, traceback: Any) -> Any:
    """The solution's context manager cannot swallow a test's failure, so it is not told of one."""
    if isinstance(error, Exception) and not isinstance(error, AssertionError):
        return _ask(proxy, "special", name, kind, error, None)
    result = _ask(proxy, "special", name, None, None, None)
    return None if name == "__exit__" else _discard(result)


async def _discard(awaitable: Any) -> None:
    await awaitable


def perform(guarded: bool, operation: str, target: Any, *arguments: Any) -> Any:
    """Do to a real object what was done to its proxy. The tests' objects show no internals."""
    match operation, arguments:
        case "call", (args, kwargs):
            return target(*args, **dict(kwargs))
        case "getattr", ("__dict__",) if guarded:
            return {name: value for name, value in vars(target).items() if name[0] != "_"}
        case "getattr", ("__dict__",) if isinstance(target, ModuleType):
            return {name: value for name, value in vars(target).items() if name[:2] != "__"}
        case (("getattr" | "setattr" | "delattr"), (name, *rest)):
            if guarded and name.startswith("_") and name not in _PUBLIC:
                raise AttributeError(name)
            return _ATTRIBUTE_OPERATIONS[operation](target, name, *rest)
        case "special", (name, *rest) if name in SPECIAL_METHODS:
            for base in type(target).__mro__:
                if name in vars(base):
                    return _bound(vars(base)[name], target)(*rest)
        case "plain", ():
            return plain_value(target)
        case "copy", (deep,):
            import copy

            return copy.deepcopy(target) if deep else copy.copy(target)
        case "await", ():
            return _run_to_end(target)
    raise TypeError(f"a {type(target).__name__} does not support that")


_ATTRIBUTE_OPERATIONS: dict[str, Any] = {"getattr": getattr, "setattr": setattr, "delattr": delattr}
_idle_loops: list[Any] = []


def _bound(member: Any, target: Any) -> Any:
    return member.__get__(target, type(target)) if hasattr(member, "__get__") else member


def _run_to_end(awaitable: Any) -> Any:
    """A callback is awaited while its own process's loop waits for us, so it needs another loop."""
    import asyncio

    waiting = asyncio._get_running_loop()
    loop = _idle_loops.pop() if _idle_loops else asyncio.new_event_loop()
    asyncio._set_running_loop(None)
    try:
        return loop.run_until_complete(awaitable)
    finally:
        asyncio._set_running_loop(waiting)
        _idle_loops.append(loop)
