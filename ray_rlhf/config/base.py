"""The base of every settings class, and the value types that they share."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")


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


def chosen(value: T | Auto) -> T:
    """A setting whose `auto` has been resolved."""
    assert value != "auto", "the settings have not been resolved"
    return value
