"""From Python's values to JSON and back, for one end of the bridge.

Data is copied, and anything else goes as a number, for which the other end makes a proxy. A copied
container keeps a number too, so that a change to either copy reaches the other.
"""

import sys
from types import CodeType, CoroutineType, FrameType, ModuleType, TracebackType
from typing import Any

from ray_rlhf.rewards.code_harness.proxies import awaited, proxy_class, special_methods
from ray_rlhf.rewards.code_harness.values import (
    SCALARS,
    arguments_of,
    build,
    fill,
    has_changed,
    is_mutable,
    is_numpy_scalar,
    items_of,
    name_of,
    plain_base,
    type_named,
)

TEST_MODULES = ("__main__", "test_solution")
# These would lead from an object of the tests' to their source and their variables.
_INTERNALS = (FrameType, TracebackType, CodeType, ModuleType)
# Their exceptions skip a test, or end it as passed.
_RUNNERS = {"unittest", "pytest", "_pytest", "pluggy", "doctest", "bdb"}
_SINGLETONS = (NotImplemented, Ellipsis)
# Every message looks for changes in the shared containers, so only the latest stay shared.
_KEPT_CONTAINERS, _KEPT_ITEMS = 64, 2000


class Codec:
    def __init__(self, bridge: Any) -> None:
        self.bridge, self.guarded = bridge, bridge.guarded
        self.last_number = int(self.guarded)  # one end has the odd numbers, and one the even
        self.objects: dict[int, Any] = {}  # ours, and the proxies of theirs
        self.numbers: dict[int, int] = {}  # by the id of an object or a container
        self.withheld: set[int] = set()  # classes that were only described, and may not be called
        self.containers: dict[int, Any] = {}
        self.items: dict[int, list[Any]] = {}  # each container's, as the other end has them

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if (number := self.numbers.get(id(value))) is not None:
            self.withheld.discard(number)
            return ["known", number]
        if kind is tuple or kind is frozenset:
            return [kind.__name__, self.encode_all(value)]
        if (arguments := arguments_of(value)) is not None:
            return self._encode_copy(value, arguments)
        if is_numpy_scalar(value):
            return ["numpy", value.dtype.str, self.encode(value.item())]
        if value is NotImplemented or value is Ellipsis:
            return ["singleton", _SINGLETONS.index(value)]
        if self.guarded and issubclass(kind, _INTERNALS):
            return None
        if issubclass(kind, type):
            return self._encode_class(value, withhold=False)
        described = self._encode_class(kind)
        number = self._register(value, self.objects)
        if issubclass(kind, BaseException):
            return ["error", number, described, self.encode_all(_state_of(value))]
        return ["coroutine" if kind is CoroutineType else "object", number, described]

    def encode_all(self, items: Any) -> list[Any]:
        return [item if type(item) in SCALARS else self.encode(item) for item in items]

    def decode(self, data: Any) -> Any:
        if type(data) in SCALARS:
            return data
        match data:
            case ["known", number] if number not in self.withheld:
                return (
                    self.containers[number] if number in self.containers else self.objects[number]
                )
            case ["described", number]:
                return self.objects[number] if number not in self.withheld else object
            case ["tuple", items]:
                return tuple(self.decode_all(items))
            case ["frozenset", items]:
                return frozenset(self.decode_all(items))
            case ["copy", name, arguments]:
                return build(name, self.decode_all(arguments))
            case ["container", number, name, arguments, items]:
                container = build(name, self.decode_all(arguments))
                self._register(container, self.containers, number)
                self._fill(number, items)
                return container
            case ["numpy", dtype, item]:
                return __import__("numpy").array(self.decode(item), dtype)[()]
            case ["singleton", index]:
                return _SINGLETONS[index]
            case ["type", name]:
                return type_named(name)
            case ["class", number, module, name, bases, methods, plain]:
                bases, plain = self.decode_all(bases), self.decode(plain)
                kind = _own_exception(module, name)
                kind = kind or proxy_class(self.bridge, name, bases, methods, plain)
                return self._keep(kind, number)
            case ["error", number, kind, state]:
                return self._decode_error(number, self.decode(kind), state)
            case [("object" | "coroutine") as form, number, kind]:
                proxy = self._keep(object.__new__(self._proxy_class(self.decode(kind))), number)
                return awaited(proxy) if form == "coroutine" else proxy
        raise ValueError("the message is malformed")

    def decode_all(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in SCALARS else self.decode(item) for item in items]

    def changes(self) -> list[Any]:
        """The shared containers that have changed here, with their new items."""
        changed = [
            number
            for number, items in self.items.items()
            if has_changed(self.containers[number], items)
        ]
        return [[number, self._encode_items(number)] for number in changed]

    def apply(self, changes: list[Any]) -> None:
        for number, items in changes:
            self._fill(number, items)

    def stale(self) -> list[int]:
        """The containers to stop sharing: all but the latest few."""
        stale, kept, room = [], 0, _KEPT_ITEMS
        for number, items in reversed(self.items.items()):
            if kept < _KEPT_CONTAINERS and len(items) <= room:
                kept, room = kept + 1, room - len(items)
            else:
                stale.append(number)
        return stale

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            del self.items[number], self.numbers[id(self.containers.pop(number))]

    def _register(self, value: Any, table: dict[int, Any], number: int | None = None) -> int:
        if number is None:
            self.last_number = number = self.last_number + 2
        elif number % 2 == self.last_number % 2 or number in table:
            raise ValueError("the number is not the other end's to give")
        table[number], self.numbers[id(value)] = value, number
        return number

    def _keep(self, value: Any, number: int) -> Any:
        self._register(value, self.objects, number)
        return value

    def _encode_copy(self, value: Any, arguments: list[Any]) -> list[Any]:
        described = [name_of(type(value)), self.encode_all(arguments)]
        if not is_mutable(value):
            return ["copy", *described]
        number = self._register(value, self.containers)
        return ["container", number, *described, self._encode_items(number)]

    def _encode_items(self, number: int) -> list[Any]:
        self.items[number] = items = items_of(self.containers[number])
        return self.encode_all(items)

    def _fill(self, number: int, encoded: list[Any]) -> None:
        self.items.pop(number, None)  # hashing a proxy sends a message, while this is half full
        fill(self.containers[number], self.decode_all(encoded))
        self.items[number] = items_of(self.containers[number])

    def _encode_class(self, kind: type, withhold: bool = True) -> list[Any]:
        if name := name_of(kind):
            return ["type", name]
        if (number := self.numbers.get(id(kind))) is not None:
            return ["described", number]
        bases = [self._encode_class(base) for base in kind.__bases__]
        number = self._register(kind, self.objects)
        shared = kind.__module__ in TEST_MODULES or _own_exception(kind.__module__, kind.__name__)
        if withhold and self.guarded and not shared:  # a file's class would open any file
            self.withheld.add(number)
        described = [str(kind.__module__), kind.__name__, bases, special_methods(kind)]
        return ["class", number, *described, self.encode(plain_base(kind))]

    def _proxy_class(self, kind: type) -> type:
        """`object` has no proxy class, and nor has one of ours that came back."""
        if "_bridge_" in vars(kind):
            return kind
        return proxy_class(self.bridge, kind.__name__, [], special_methods(kind), None)

    def _decode_error(self, number: int, kind: Any, state: list[Any]) -> BaseException:
        if not issubclass(kind, BaseException):
            kind = Exception
        arguments = self.decode(state[0])
        if kind.__module__ == "builtins":
            error = kind(*arguments)
        else:  # its constructor may want other arguments than it keeps
            error = kind.__new__(kind, *arguments)
            error.args = arguments
        self._keep(error, number)
        error.__cause__, attributes = self.decode_all(state[1:])
        if "_bridge_" not in vars(kind):
            vars(error).update(item for item in attributes if not item[0].startswith("_"))
        return error


def _state_of(error: Any) -> list[Any]:
    built_in = type(error).__module__ == "builtins"
    arguments = error.__reduce__()[1] if built_in else error.args  # an OSError's file name
    return [arguments, error.__cause__, tuple(vars(error).items())]


def _own_exception(module: str, name: str) -> type | None:
    """An exception class that this process has too, unless it means something to a test runner."""
    found = sys.modules.get(module)
    if type(found) is not ModuleType or module in (*TEST_MODULES, "solution"):
        return None
    kind = vars(found).get(name)
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        return None
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return kind if kind.__module__ == module and not packages & _RUNNERS else None
