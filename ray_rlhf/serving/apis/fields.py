"""Reading a request's JSON so that no field is ignored, and each error names its field."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ray_rlhf.core.input_limits import OverLimit, check_structure
from ray_rlhf.serving.calls import ApiError
from ray_rlhf.text.literals import parse_json

_KINDS = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


class Fields:
    """One JSON object, whose fields are taken one by one. A null counts as left out."""

    def __init__(self, given: Any, where: str = "") -> None:
        if not isinstance(given, dict):
            raise invalid(where, "must be an object", "invalid_type")
        self.left = {name: value for name, value in given.items() if value is not None}
        self.prefix = f"{where}." if where else ""

    def optional(self, name: str, *kinds: type) -> Any:
        value = self.left.pop(name, None)
        if value is not None and type(value) not in kinds:
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            raise self.invalid(name, f"must be {wanted}", "invalid_type")
        return value

    def required(self, name: str, *kinds: type) -> Any:
        if name not in self.left:
            raise self.invalid(name, "is required", "missing_required_parameter")
        return self.optional(name, *kinds)

    def integer(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        return self._within(name, self.optional(name, int), least, most)

    def number(self, name: str, least: int, most: int) -> float | None:
        value = self._within(name, self.optional(name, int, float), least, most)
        return None if value is None else float(value)

    def one_of(self, name: str, values: Collection[str], default: str | None = None) -> str:
        """The field is required unless it has a default."""
        value = self.left.pop(name, default)
        if not isinstance(value, str) or value not in values:
            raise self._unsupported(name, values)
        return value

    def nested(self, name: str) -> "Fields":
        return Fields(self.optional(name, dict) or {}, self.prefix + name)

    def each(self, name: str) -> Iterator["Fields"]:
        for position, value in enumerate(self.optional(name, list) or ()):
            yield Fields(value, f"{self.prefix}{name}[{position}]")

    def finish(self, inert: Collection[str] = (), neutral: Mapping[str, Any] | None = None) -> None:
        """Refuse the fields that were not taken.

        The `inert` ones cannot change a reply. Those in `neutral` could, so they pass only with
        the value given there.
        """
        for name, value in self.left.items():
            if name in inert:
                continue
            if not neutral or name not in neutral:
                raise self.invalid(name, "is not supported by this server", "unsupported_parameter")
            if value != neutral[name]:
                raise self._unsupported(name, [neutral[name]])

    def invalid(self, name: str, fault: str, code: str = "invalid_value") -> ApiError:
        return invalid(self.prefix + name[:100], fault, code)

    def _within(self, name: str, value: Any, least: int, most: int) -> Any:
        if value is not None and not least <= value <= most:
            raise self.invalid(name, f"must be from {least:,} to {most:,}")
        return value

    def _unsupported(self, name: str, values: Collection[Any]) -> ApiError:
        allowed = " or ".join(map(json.dumps, values))
        return self.invalid(name, f"can only be {allowed} on this server", "unsupported_value")


def invalid(param: str, fault: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"'{param}' {fault}.", code=code, param=param)


def read_body(body: bytes) -> Fields:
    try:
        value = read_json(body.decode(), allow_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.", code="invalid_json")
    return Fields(value)


def read_json(text: str, allow_nan: bool) -> Any:
    """Raises a ValueError also for what Python's parser accepts but a tokenizer does not."""
    try:
        value = parse_json(text, "it")
        check_structure(value, "it")
        json.dumps(value, ensure_ascii=False, allow_nan=allow_nan).encode()
    except OverLimit as error:
        raise ValueError(str(error)) from None
    except UnicodeEncodeError:
        raise ValueError("a string has a lone surrogate") from None
    return value
