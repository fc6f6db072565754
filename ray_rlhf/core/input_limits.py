"""Limits on the size and nesting of what we read. docs/troubleshooting.md lists them for users.

Each is far above real use. It lets a wrong input be refused before it takes much time or memory.
"""

from dataclasses import dataclass
from typing import Any

from ray_rlhf.core.errors import InputError


class OverLimit(InputError):
    """An input is too large or too deep."""


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def __str__(self) -> str:
        return f"the limit of {self.most:,} {self.unit}"

    def check(self, size: float, what: object) -> None:
        if size > self.most:
            raise self.error(what)

    def error(self, what: object, advice: str = "") -> OverLimit:
        return OverLimit(f"{what} is over {self}; {advice}".removesuffix("; "))


NESTING = Limit(100, "levels of nesting")

CONFIG_SIZE = Limit(1_000_000, "bytes in a config")
CONFIG_VALUES = Limit(20_000, "values in a config")

ROW_SIZE = Limit(64_000_000, "characters in a row")
ROW_TEXT = Limit(16_000_000, "characters of text for the model")
VALUES = Limit(5_000_000, "values")
PYTHON_TOKENS = Limit(2_000_000, "tokens of Python in a cell")
DOCUMENT_SIZE = Limit(750_000_000, "bytes in a text file")
PARQUET_PAGE = Limit(300_000_000, "bytes in a page of Parquet")
IMAGE_PIXELS = Limit(80_000_000, "pixels in an image")
IMAGE_SIZE = Limit(256_000_000, "bytes in an image")

REPLY_SIZE = Limit(32_000_000, "bytes in a reply")
OBSERVATION = Limit(4_000_000, "characters in an observation")
SCORE = Limit(10**12, "on the size of a score")
MCP_TOOLS = Limit(10_000, "tools of an MCP server")

REQUEST_SIZE = Limit(64_000_000, "bytes in a request")
REQUEST_IMAGES = Limit(500, "images in a request")
REQUEST_PIXELS = Limit(400_000_000, "pixels in a request's images")
REQUEST_MARKS = Limit(300_000, "commas and opening brackets in a request")
CHOICES = Limit(128, "choices in a request")
STOP_STRINGS = Limit(16, "stop strings")
STOP_LENGTH = Limit(1_000, "characters in a stop string")

_CONTAINERS = (dict, list, tuple)
_SCALARS = frozenset((str, int, float, bool, type(None)))


def check_structure(value: Any, what: object) -> None:
    """Raise if its lists and mappings nest too deeply, or hold too many values."""
    flat = isinstance(value, dict) and _SCALARS.issuperset(map(type, value.values()))
    if flat and len(value) <= VALUES.most:  # as most rows are
        return
    level, values = [value] if isinstance(value, _CONTAINERS) else [], 0
    for _ in range(NESTING.most):
        VALUES.check(values := values + sum(map(len, level)), what)
        level = [
            part
            for container in level
            for part in (container.values() if isinstance(container, dict) else container)
            if isinstance(part, _CONTAINERS)
        ]
        if not level:
            return
    raise NESTING.error(what)
