"""Continuous batching: which rows decode, which wait, and which give their pages back.

The schedule follows from the rows alone, and never from a clock, so a run on a CPU is repeatable.
Only an episode's rows come when their tools have answered.
"""

from bisect import insort
from collections.abc import Hashable
from itertools import count
from operator import attrgetter

from ray_rlhf.rollout.kv_cache import PAGE_TOKENS
from ray_rlhf.rollout.pages import PageAllocator, PageWork, Sequence
from ray_rlhf.rollout.rows import Row

READ_AHEAD = 1 / 4  # of the slots: waiting rows whose prompts may share a prefill
_BY_ARRIVAL = attrgetter("arrival")


class Scheduler:
    """Rows decode in the order of their arrival, up to `slots` at once and as the pages allow.

    When pages run out, the youngest row is preempted: it keeps its tokens, and is prefilled again
    later. Between its turns an episode's row is paused: it has no slot, but keeps its pages.
    """

    def __init__(self, pages: int, slots: int, budget: int, states: int = 0) -> None:
        """A prefill takes `budget` tokens. A hybrid has slots for so many recurrent `states`."""
        self.allocator, self.slots, self.budget = PageAllocator(pages, states), slots, budget
        self.sequences: dict[Row, Sequence] = {}  # by arrival
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._idle_holders: set[Sequence] = set()  # paused or waiting, and they may have pages
        self._arrivals = count()
        self._stalled = False  # paused rows hold the pages that the next row needs

    @property
    def can_decode(self) -> bool:
        return bool(self.running or (self.waiting and not self._stalled))

    def add(self, row: Row, root: Hashable, prompt_key: tuple[int, ...]) -> None:
        """A new row, or a paused one that has its next turn to write."""
        if row not in self.sequences:
            self.sequences[row] = Sequence(row, next(self._arrivals), root, prompt_key)
        insort(self.waiting, self.sequences[row], key=_BY_ARRIVAL)
        self._stalled = False

    def schedule(self, steps: int) -> PageWork:
        """Choose the rows that are `running`, and give each the pages for so many steps."""
        grown = 0
        while grown < len(self.running):
            sequence = self.running[grown]
            tokens = _tokens_after(sequence, steps)
            if self._make_room(sequence, self.allocator.lacking(sequence, tokens)):
                self.allocator.grow(sequence, tokens)
                grown += 1
            else:
                self._preempt(youngest := self.running.pop())
                insort(self.waiting, youngest, key=_BY_ARRIVAL)
        if self.waiting and len(self.running) < self.slots:
            self._admit(steps)
        self._stalled = not self.running
        return self.allocator.take_work()

    def retire(self) -> list[Sequence]:
        """Pause the rows that have ended a turn. Each keeps its pages until it is removed."""
        ended = [sequence for sequence in self.running if not sequence.row.room]
        self.running = [sequence for sequence in self.running if sequence.row.room]
        self._idle_holders.update(ended)
        return ended

    def remove(self, row: Row) -> None:
        if not (sequence := self.sequences.pop(row, None)):  # cancelled before it was added
            return
        self.allocator.release(sequence)
        self._idle_holders.discard(sequence)
        if row.room:
            self.waiting = [other for other in self.waiting if other is not sequence]
            self.running = [other for other in self.running if other is not sequence]
        self._stalled = False

    def _admit(self, steps: int) -> None:
        """A page stays free for each row that may grow, or a new row would be preempted at once."""
        allocator, spare = self.allocator, sum(map(self._may_grow, self.running))
        while self.waiting and len(self.running) < self.slots:
            sequence = self.waiting[0]
            tokens = _tokens_after(sequence, steps)
            self._share_prompt(sequence)
            if not self._make_room(sequence, allocator.lacking(sequence, tokens) + spare):
                return
            allocator.add_prompt(sequence)
            allocator.grow(sequence, tokens)
            self._idle_holders.remove(sequence)
            insort(self.running, self.waiting.pop(0), key=_BY_ARRIVAL)
            spare += self._may_grow(sequence)
        if allocator.work.prompts:
            self._read_ahead(spare)

    def _read_ahead(self, spare: int) -> None:
        """Prefilling one prompt takes as long as a decode step, so add the next rows' prompts."""
        allocator = self.allocator
        room = -sum(span.end - span.start for span in allocator.work.prompts) % self.budget
        for sequence in self.waiting[: int(READ_AHEAD * self.slots)]:
            self._share_prompt(sequence)
            pages = allocator.lacking(sequence)
            room -= pages * PAGE_TOKENS
            fits = pages + spare <= allocator.free and allocator.has_states_for(sequence, False)
            if room < 0 or not fits:
                return
            allocator.add_prompt(sequence)

    def _share_prompt(self, sequence: Sequence) -> None:
        self.allocator.share_prompt(sequence)
        self._idle_holders.add(sequence)

    def _may_grow(self, sequence: Sequence) -> bool:
        return self.allocator.lacking(sequence, _tokens_after(sequence, sequence.row.room + 1)) > 0

    def _make_room(self, sequence: Sequence, pages: int) -> bool:
        """Preempt younger rows that are not running, until so many pages and a state are free."""

        def fits() -> bool:
            return pages <= self.allocator.free and self.allocator.has_states_for(sequence, True)

        if not fits():
            for other in sorted(self._idle_holders, key=_BY_ARRIVAL, reverse=True):
                if fits() or other.arrival <= sequence.arrival:
                    break
                self._preempt(other)
        return fits()

    def _preempt(self, sequence: Sequence) -> None:
        sequence.row.preemptions += bool(sequence.table)
        self.allocator.release(sequence)
        self._idle_holders.discard(sequence)


def _tokens_after(sequence: Sequence, steps: int) -> int:
    """Its tokens in the cache after these steps."""
    return sequence.position + min(steps, sequence.row.steps_with_slots)
