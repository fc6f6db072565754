"""The count of rows that were dropped or shortened, by reason."""

from collections import Counter

from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.data.items import Item


class TooLong(Dropped):
    """The row is over a limit on tokens, and nobody asked for it to be cut."""


class RowCounts:
    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.shortened: Counter[str] = Counter()
        self.too_long: set[str] = set()  # the origins of the rows that were dropped for that
        self._first: dict[str, str] = {}
        self._advice: dict[str, str] = {}

    def drop(self, item: Item, reason: str, advice: str = "") -> None:
        self.dropped[reason] += 1
        self._first.setdefault(reason, item.origin)
        self._advice[reason] = advice

    def shorten(self, item: Item, reason: str) -> None:
        self.shortened[reason] += 1
        self._first.setdefault(reason, item.origin)

    def add(self, other: "RowCounts") -> None:
        self.dropped += other.dropped
        self.shortened += other.shortened
        self.too_long |= other.too_long
        self._first = other._first | self._first
        self._advice |= other._advice

    def lines(self) -> list[str]:
        return self._lines("dropped", self.dropped) + self._lines("shortened", self.shortened)

    def check(self, kept: int, max_dropped: float, purpose: str) -> None:
        """Refuse a set of rows that loses too many. `purpose` is, for example, `train on`."""
        dropped = self.dropped.total()
        if not dropped or (kept and dropped / (kept + dropped) <= max_dropped):
            return
        causes = "; ".join(self._lines("dropped", self.dropped))
        ways = [self._advice[reason] for reason, _ in self.dropped.most_common()]
        advice = "; ".join(dict.fromkeys(filter(None, ways)))
        advice = f". To keep them, {advice}" if advice else ""
        if not kept:
            raise InputError(f"no row is left to {purpose}: {causes}{advice}")
        raise InputError(
            f"{dropped:,} of the {kept + dropped:,} rows to {purpose} would be left out, and "
            f"data.max_dropped allows a share of {max_dropped:g}: {causes}{advice}. To go on "
            "without them, raise data.max_dropped"
        )

    def _lines(self, fate: str, counts: Counter[str]) -> list[str]:
        return [
            f"{count:,} {fate}, as {reason}; first at {self._first[reason]}"
            for reason, count in counts.items()
        ]
