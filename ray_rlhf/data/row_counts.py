"""The count of rows that were dropped or shortened, by reason."""

from collections import Counter

from ray_rlhf.data.items import Item
from ray_rlhf.errors import InputError


class Dropped(InputError):
    """A row cannot be used, and the message is the reason under which it is counted."""


class RowCounts:
    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.shortened: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def drop(self, item: Item, reason: str) -> None:
        self.dropped[reason] += 1
        self._first.setdefault(reason, item.origin)

    def shorten(self, item: Item, reason: str) -> None:
        self.shortened[reason] += 1
        self._first.setdefault(reason, item.origin)

    def lines(self) -> list[str]:
        return [
            f"{count:,} {fate}, as {reason}; first at {self._first[reason]}"
            for fate, counts in (("dropped", self.dropped), ("shortened", self.shortened))
            for reason, count in counts.items()
        ]
