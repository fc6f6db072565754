"""Continuous batching: which rows decode, and which segments are prefilled or freed.

The schedule follows from the rows alone, and never from a clock, so a run on a CPU is repeatable.
Only an episode's rows come when their tools have answered.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterator
from itertools import groupby, islice

from ray_rlhf.models.batching import KEYS_PER_TOKEN
from ray_rlhf.models.prefixes import Ids, Segment, extend, shared_prefixes
from ray_rlhf.rollout.kv_cache import KVCache, Pool
from ray_rlhf.rollout.rows import Row

_SHORTEST_PREFIX = 16  # tokens; sharing fewer between groups is not worth a page
_RAREST_PREFIX = 1 / 8  # of the slots; a page of `prefixes` costs as if all of them used it
_ROWS_PER_SLOT = 4  # the most episodes in progress
READ_AHEAD = 1 / 4  # of the slots: waiting rows whose prompts may share a prefill


class Scheduler:
    """Rows wait in a queue. `admit` fills the free slots, and `retire` takes finished rows out.

    Between its turns, an episode's row is paused: it keeps its pages, and gives up its slot.
    """

    def __init__(self, rows: list[Row], cache: KVCache, slots: int, budget: int) -> None:
        self.cache, self.slots, self.budget = cache, slots, budget
        self.waiting, self.active = deque[Row](), list[Row]()
        self.paused: set[Row] = set()
        self.resuming: deque[Row] = deque()  # paused rows that wait for a slot
        self.responses: dict[Row, Segment] = {}  # each one's path holds the row's prompt
        self.pools: dict[Segment, Pool] = {}
        self.users: Counter[Segment] = Counter()
        self.add(rows)
        self._bound_pools(rows)

    @property
    def can_decode(self) -> bool:
        return bool(self.active or self.resuming or (self.waiting and self._room_for_new))

    @property
    def _room_for_new(self) -> int:
        """Paused rows hold memory, so only so many may be in progress."""
        return max(_ROWS_PER_SLOT * self.slots - len(self.active) - len(self.paused), 0)

    def add(self, rows: list[Row]) -> None:
        """New rows, and paused ones that have their next turn to write."""
        new = [row for row in rows if row not in self.paused]
        self.resuming += (row for row in rows if row in self.paused)
        self._segment(new)
        self.waiting += new
        self.users.update(one for row in new for one in self.responses[row].path)

    def resume(self) -> list[Row]:
        """Give the free slots to paused rows first. Their observations are not yet prefilled."""
        free = min(self.slots - len(self.active), len(self.resuming))
        resumed = [self.resuming.popleft() for _ in range(free)]
        self.active += resumed
        self.paused.difference_update(resumed)
        return resumed

    def admit(self) -> Iterator[list[Segment]]:
        """Fill the free slots. Yields the batches to prefill, each with its pages reserved."""
        free = min(self.slots - len(self.active), len(self.waiting), self._room_for_new)
        admitted = [self.waiting.popleft() for _ in range(free)]
        self.active += admitted
        needed = self._not_prefilled(admitted)
        # Prefilling one prompt takes as long as a decode step, so add the next rows' prompts.
        ahead = islice(self.waiting, int(READ_AHEAD * self.slots) if needed else 0)
        batch, tokens, keys = list[Segment](), 0, 0
        for segment in needed | self._not_prefilled(list(ahead)):
            tokens, keys = tokens + len(segment.ids), keys + segment.end
            if batch and (tokens > self.budget or keys > KEYS_PER_TOKEN * self.budget):
                if segment not in needed:
                    break
                yield batch
                batch, tokens, keys = [], len(segment.ids), segment.end
            self.pools[segment].reserve(segment, len(segment.ids))
            batch.append(segment)
        if batch:
            yield batch

    def retire(self) -> list[Row]:
        """Take out the rows that have ended a turn. An episode's is paused, and any other freed."""
        finished = [row for row in self.active if not row.room]
        self.active = [row for row in self.active if row.room]
        self.paused.update(row for row in finished if row.multi_turn)
        self.free([row for row in finished if not row.multi_turn])
        return finished

    def free(self, rows: list[Row]) -> None:
        """Free the pages that no other row needs."""
        self.paused.difference_update(rows)
        segments = [segment for row in rows for segment in self.responses[row].path]
        self.users.subtract(segments)
        for pool in self.cache:
            pool.free(segment for segment in segments if not self.users[segment])

    def _bound_pools(self, rows: list[Row]) -> None:
        """Tell each pool the most pages that these rows can hold at once."""
        responses, *shared = self.cache
        if not rows:  # episodes come later, and their lengths are unknown
            for pool in self.cache:
                pool.most = math.inf
            return
        own = [math.ceil(row.room / responses.page_tokens) for row in rows]
        responses.most = responses.used + sum(heapq.nlargest(self.slots, own))
        for pool in shared:
            pages = {
                segment: math.ceil(len(segment.ids) / pool.page_tokens)
                for segment in self.pools
                if self.pools[segment] is pool
            }
            held = (sum(pages.get(one, 0) for one in self.responses[row].path) for row in rows)
            longest = heapq.nlargest(int((1 + READ_AHEAD) * self.slots), held)
            pool.most = min(sum(longest), sum(pages.values()))

    def _not_prefilled(self, rows: list[Row]) -> dict[Segment, None]:
        segments = (segment for row in rows for segment in self.responses[row].path[:-1])
        return {segment: None for segment in segments if segment not in self.pools[segment].pages}

    def _segment(self, rows: list[Row]) -> None:
        """A prompt's last token is not prefilled: it is the input of the row's first step."""
        groups: list[tuple[Ids, list[Row]]] = []
        size, page = self.cache.prompts.rows_per_page, self.cache.prompts.page_tokens
        for prompt, same in groupby(rows, lambda row: (*row.prompt, *row.ids)[:-1]):
            members = list(same)
            groups += [(prompt, members[at : at + size]) for at in range(0, len(members), size)]

        def worthwhile(tokens: int, sharing: list[int]) -> bool:
            sharing_rows = sum(len(groups[number][1]) for number in sharing)
            return tokens >= _SHORTEST_PREFIX and sharing_rows >= _RAREST_PREFIX * self.slots

        longest = max(self.budget // page, 1) * page
        prefixes = shared_prefixes([prompt for prompt, _ in groups], worthwhile, longest)
        held = [one for one in self.cache.prefixes.pages if self.users[one]]
        for (prompt, members), prefix in zip(groups, prefixes, strict=True):
            prefix = _longest_prefix(prompt, held) or prefix
            self.pools |= dict.fromkeys(prefix.path if prefix else (), self.cache.prefixes)
            last = extend(prefix, prompt, longest)
            for segment in last.path if last else ():
                self.pools.setdefault(segment, self.cache.prompts)
            self.responses |= {row: Segment(last, ()) for row in members}


def _longest_prefix(prompt: Ids, held: list[Segment]) -> Segment | None:
    """The segment, of those in the cache, that holds the most of this prompt's start."""
    fitting = (
        last for last in held if all(prompt[one.start : one.end] == one.ids for one in last.path)
    )
    return max(fitting, key=lambda segment: segment.end, default=None)
