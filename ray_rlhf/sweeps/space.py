"""The values that a sweep may give one setting."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from ray_rlhf.config.base import Settings

if TYPE_CHECKING:
    from numpy.random import Generator

_End = Annotated[int, Field(gt=-(2**62), lt=2**62)]
_INSIDE = 1 / math.pi  # how far into a range to test; a round number would pass as an integer


class Range(Settings):
    choice: list[JsonValue] | None = None
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    randint: tuple[_End, _End] | None = None  # without its upper end, as in Ray Tune

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or sum(value is not None for value in raw.values()) != 1:
            raise ValueError(
                "should be {choice: [a, b]}, or uniform, loguniform or randint with [low, high]"
            )
        kind, ends = next(item for item in raw.items() if item[1] is not None)
        pair = isinstance(ends, list | tuple) and len(ends) == 2
        if kind in ("uniform", "loguniform", "randint") and not pair:
            raise ValueError(f"{kind} should be [low, high], not {ends!r}")
        return raw

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        ends = self.uniform or self.loguniform or self.randint
        if self.choice == [] or (ends and ends[0] >= ends[1]):
            raise ValueError(f"the range {list(ends or ())} is empty")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("loguniform should lie above 0")
        for at, value in enumerate(self.choice or ()):
            if value in (self.choice or [])[:at]:
                raise ValueError(f"choice {at + 1} is given twice")
        return self

    @property
    def values(self) -> Sequence[Any] | None:
        """All the values, or None for a continuous range."""
        return range(*self.randint) if self.randint else self.choice

    @property
    def size(self) -> float:
        return (
            self.randint[1] - self.randint[0]
            if self.randint
            else len(self.choice or ()) or math.inf
        )

    @property
    def test_values(self) -> list[Any]:
        """If a setting accepts these values, it accepts the whole range."""
        if self.randint:
            return sorted({self.randint[0], self.randint[1] - 1})
        if ends := self.uniform or self.loguniform:
            return [*ends, ends[0] + _INSIDE * (ends[1] - ends[0])]
        return self.choice or []

    def holds(self, value: Any) -> bool:
        if self.randint:
            return type(value) is int and value in range(*self.randint)
        if ends := self.uniform or self.loguniform:
            return type(value) in (int, float) and ends[0] <= value <= ends[1]
        return value in (self.choice or ())

    def stratum(self, value: Any, strata: int) -> int:
        """Which of so many equal parts the value lies in. A choice has a part for each value."""
        if self.choice:
            return self.choice.index(value)
        if self.randint:
            return ((value - self.randint[0] + 1) * strata - 1) // int(self.size)
        low, high = self._scaled_ends
        share = ((math.log(value) if self.loguniform else value) - low) / (high - low)
        return min(int(share * strata), strata - 1)

    def draw(self, stratum: int, strata: int, random: "Generator") -> Any:
        """A random value from that part."""
        if self.choice:
            return self.choice[stratum]
        if self.randint:
            start, end = (part * int(self.size) // strata for part in (stratum, stratum + 1))
            return self.randint[0] + int(random.integers(start, end))
        low, high = self._scaled_ends
        scaled = low + (high - low) * (stratum + random.random()) / strata
        return math.exp(scaled) if self.loguniform else scaled

    @property
    def _scaled_ends(self) -> tuple[float, float]:
        if self.loguniform:
            return math.log(self.loguniform[0]), math.log(self.loguniform[1])
        assert self.uniform
        return self.uniform
