"""The types whose values are copied between the tests and the solution, and how.

Only these exact types are ever built from a message, so no copy has methods that the solution
wrote. A type goes by its package and name, so that none is imported until a value needs it.
"""

import sys
from collections.abc import Callable, Mapping, Set
from operator import is_
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, str})
_PLAIN = (int, float, complex, bytes, tuple, list, dict, set, frozenset)


def _fields(names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names.split()]


def _text(value: Any) -> list[Any]:
    return [str(value)]


def _nothing(value: Any) -> list[Any]:
    return []


_TIME = "hour minute second microsecond tzinfo"
# Each gives the arguments of the type's constructor.
_IMMUTABLE: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.bytes": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.complex": _fields("real imag"),
    "builtins.range": _fields("start stop step"),
    "builtins.slice": _fields("start stop step"),
    "decimal.Decimal": _text,
    "fractions.Fraction": _fields("numerator denominator"),
    "datetime.date": _fields("year month day"),
    "datetime.time": _fields(_TIME),
    "datetime.datetime": _fields(f"year month day {_TIME}"),
    "datetime.timedelta": _fields("days seconds microseconds"),
    "datetime.timezone": lambda value: list(value.__getinitargs__()),
    "zoneinfo.ZoneInfo": _text,
    "pathlib.PosixPath": _text,
    "pathlib.PurePosixPath": _text,
    "uuid.UUID": _text,
    "ipaddress.IPv4Address": _text,
    "ipaddress.IPv6Address": _text,
    "ipaddress.IPv4Network": _text,
    "ipaddress.IPv6Network": _text,
}
# These are built empty and then filled, so that they can hold themselves and be updated.
_MUTABLE: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.list": _nothing,
    "builtins.dict": _nothing,
    "builtins.set": _nothing,
    "builtins.bytearray": _nothing,
    "collections.OrderedDict": _nothing,
    "collections.Counter": _nothing,
    "collections.defaultdict": _fields("default_factory"),
    "collections.deque": lambda value: [(), value.maxlen],
    "array.array": _fields("typecode"),
    "numpy.ndarray": lambda value: [value.shape, value.dtype.str],
}
_CONSTRUCTORS = _IMMUTABLE | _MUTABLE
_OTHERS = {f"builtins.{kind.__name__}" for kind in (*_PLAIN, bool, str, object)}
_names: dict[type, str | None] = {}


def name_of(kind: type) -> str | None:
    """The name of a type that both processes know, if it is one."""
    if kind not in _names:
        package = str(kind.__module__).partition(".")[0]
        name = f"{package}.{kind.__name__}"
        known = name in _CONSTRUCTORS or name in _OTHERS
        real = known and getattr(sys.modules.get(package), kind.__name__, None) is kind
        _names[kind] = name if real else None
    return _names[kind]


def type_named(name: str) -> Any:
    if name not in _CONSTRUCTORS and name not in _OTHERS:
        raise ValueError(f"{name} is not a type that is copied")
    package, _, own = name.partition(".")
    return getattr(__import__(package), own)


def arguments_of(value: Any) -> list[Any] | None:
    """What its type's constructor needs to make a copy; None if the value cannot be copied."""
    name = name_of(type(value))
    if name not in _CONSTRUCTORS or (_is_array(value) and value.dtype.names):
        return None
    return _CONSTRUCTORS[name](value)


def build(name: str, arguments: list[Any]) -> Any:
    if name == "numpy.ndarray":  # its own constructor would also take raw memory
        return __import__("numpy").zeros(*arguments)
    return type_named(name)(*arguments)


def is_mutable(value: Any) -> bool:
    return name_of(type(value)) in _MUTABLE


def is_numpy_scalar(value: Any) -> bool:
    kind = type(value)
    from_numpy = kind.__module__ == "numpy" and issubclass(kind, sys.modules["numpy"].generic)
    return from_numpy and type(value.item()) is not kind and not value.dtype.names


def items_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    if _is_array(container):
        return list(container.flat) if container.dtype.hasobject else [container.tobytes()]
    return list(container)


def has_changed(container: Any, items: list[Any]) -> bool:
    """By identity, since 1 equals 1.0, and since `==` might ask the other process."""
    if type(container) is list:
        now = container
    elif name_of(type(container)) == "array.array" or (
        _is_array(container) and not container.dtype.hasobject
    ):
        return items_of(container) != items
    else:
        now = items_of(container)
    return len(now) != len(items) or not all(map(is_, now, items))


def fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        container.clear()
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.clear()
        container.update(items)
    elif not _is_array(container):
        while container:  # an array.array has no `clear`
            container.pop()
        container.extend(items)
    elif container.dtype.hasobject:
        for index, item in enumerate(items):
            container.flat[index] = item
    elif container.nbytes:
        container.flat = sys.modules["numpy"].frombuffer(items[0], container.dtype)


def plain_base(kind: type) -> type | None:
    """The built-in type that this one extends, as a named tuple's is tuple."""
    return next((base for base in (*_PLAIN, str) if issubclass(kind, base)), None)


def plain_value(value: Any) -> Any:
    """An object's data in a type that is copied; or NotImplemented, if it has no such form."""
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum's name
    if base := plain_base(type(value)):
        return base(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return set(value)
    return NotImplemented


def _is_array(value: Any) -> bool:
    return name_of(type(value)) == "numpy.ndarray"
