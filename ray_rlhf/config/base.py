"""The base of every settings class, and the value types that they share."""

import difflib
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Auto = Literal["auto"]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Seed = Annotated[Whole, Field(lt=2**63)]
Quantization = Literal["none", "nf4", "int8"]
Text = Annotated[str, Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            for key in raw:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown setting '{key}'; {suggest(key, cls.model_fields)}")
        return raw


def suggest(name: object, known: Iterable[str]) -> str:
    """The nearest of the known names, or all of them where none is near."""
    known = list(known)
    if near := difflib.get_close_matches(str(name), known, n=1):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(known)}"


def with_values(settings: S, values: Mapping[str, Any]) -> S:
    """A copy with these `section.key` values. They are not validated."""
    for dotted, value in values.items():
        section, key = dotted.split(".")
        changed = getattr(settings, section).model_copy(update={key: value})
        settings = settings.model_copy(update={section: changed})
    return settings


def copied(value: Any) -> Any:
    """A deep copy of settings. The user's objects in them are shared, as one may hold a model."""
    if isinstance(value, BaseModel):
        value = value.model_copy()
        vars(value).update(copied(vars(value)))  # `update` would mark every setting as given
        return value
    if isinstance(value, dict):
        return {key: copied(part) for key, part in value.items()}
    return list(map(copied, value)) if isinstance(value, list) else value


def only_auto(settings: Settings, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `section.key` values that the settings leave at `auto`."""
    return {key: value for key, value in values.items() if attrgetter(key)(settings) == "auto"}


def not_auto(value: T | Auto) -> T:
    """Narrow the type of a setting whose `auto` has been resolved."""
    assert value != "auto", "the settings have not been resolved"
    return value
