"""Cutting sequences into segments, so that a prefix which several share is computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens. Its parent, and that one's parents, hold all the tokens before it."""

    parent: "Segment | None"
    ids: Ids

    @cached_property
    def path(self) -> list["Segment"]:
        """From the sequence's first segment to this one."""
        path, segment = [self], self.parent
        while segment:
            path.append(segment)
            segment = segment.parent
        return path[::-1]

    @cached_property
    def start(self) -> int:
        return sum(len(segment.ids) for segment in self.path[:-1])

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


def extend(parent: Segment | None, ids: Ids, longest: int | None = None) -> Segment | None:
    """The last segment of `ids`, whose start `parent` holds. New ones have at most `longest`."""
    start, size = parent.end if parent else 0, longest or len(ids) or 1
    for at in range(start, len(ids), size):
        parent = Segment(parent, ids[at : at + size])
    return parent


def shared_prefixes(
    sequences: Sequence[Ids],
    worthwhile: Callable[[int, list[int]], bool] = lambda tokens, members: True,
    longest: int | None = None,
) -> list[Segment | None]:
    """For each sequence, the last segment that it shares with another; None if it shares none.

    `worthwhile` is asked about each segment: its length, and the sequences that would share it.
    """
    found: list[Segment | None] = [None] * len(sequences)
    ordered = sorted(range(len(sequences)), key=sequences.__getitem__)
    stack: list[tuple[list[int], Segment | None]] = [(ordered, None)] if ordered[1:] else []
    while stack:
        members, parent = stack.pop()
        first = sequences[members[0]]
        depth = common_length(first, sequences[members[-1]])
        if worthwhile(depth - (parent.end if parent else 0), members):
            parent = extend(parent, first[:depth], longest)
        following = {member: sequences[member][depth : depth + 1] for member in members}
        for token, group in groupby(members, following.get):
            branch = list(group)
            if token and len(branch) > 1:
                stack.append((branch, parent))
            for member in branch:
                found[member] = parent
    return found


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
