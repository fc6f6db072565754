"""Which pages of the KV cache each row holds. Rows share the pages of a common prefix."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, pages_for
from ray_rlhf.rollout.rows import Row


@dataclass(eq=False)
class PromptPage:
    """Tokens of a prompt. It is never written again, so any row with that prefix may read it."""

    number: int
    key: Hashable  # the page before it, and its own tokens
    users: int = 0
    # The trunk's output for the span that prefilled it, where it ends there, and all up to that.
    trunk: Tensor | None = None
    trunk_end: int = 0
    piece: Tensor | None = None


@dataclass(eq=False)
class Sequence:
    """A row in the engine. Its last token is never prefilled: it is the next step's input.

    If the rest of the prompt ends within a page, the row's own pages start with a copy of that.
    """

    row: Row
    arrival: int
    root: Hashable  # all that its keys depend on beside its tokens, such as its adapter's version
    prompt_pages: list[PromptPage] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # the prompt's full pages, and then its own
    cached: int = 0  # tokens
    recorded: int = 0  # the position up to which the row has its trunk's output

    @property
    def position(self) -> int:
        """Of its last token."""
        return len(self.row.prompt) + len(self.row.ids) - 1

    @property
    def shared_tokens(self) -> int:
        return len(self.row.prompt) - 1

    @property
    def full_prompt_pages(self) -> int:
        return self.shared_tokens // PAGE_TOKENS


class Span(NamedTuple):
    """Tokens of a sequence to prefill. Those before them are in the cache by then."""

    sequence: Sequence
    table: list[int]
    start: int
    end: int


@dataclass
class PageWork:
    """What must be done to the cache before the next decode step, in this order."""

    erase: list[int] = field(default_factory=list)
    prompts: list[Span] = field(default_factory=list)
    copy: list[tuple[int, int]] = field(default_factory=list)
    responses: list[Span] = field(default_factory=list)  # observations, and preempted rows' tokens


class PageAllocator:
    """Hands out the lowest free pages. Page 0 is kept for padding rows to write to."""

    def __init__(self, pages: int) -> None:
        self.pages, self.work = pages, PageWork()
        self._untouched = 1  # no page from here on has been used
        self._returned: list[int] = []
        self._prompts: dict[Hashable, PromptPage] = {}

    @property
    def free(self) -> int:
        return self.pages - self._untouched + len(self._returned)

    def share_prompt(self, sequence: Sequence) -> None:
        """Give it the pages of its prompt that are in the cache already."""
        for key in self._lacking_keys(sequence):
            if key not in self._prompts:
                return
            self._hold(sequence, self._prompts[key])

    def lacking(self, sequence: Sequence, tokens: int = 0) -> int:
        """The pages that it needs for its prompt, and for so many tokens in all."""
        prompt = pages_for(sequence.shared_tokens) - len(sequence.prompt_pages)
        held = len(sequence.table) or sequence.full_prompt_pages
        return prompt + max(pages_for(tokens) - held, 0)

    def add_prompt(self, sequence: Sequence) -> None:
        """After `share_prompt`, give it new pages for the rest of its prompt."""
        start = len(sequence.prompt_pages) * PAGE_TOKENS
        for key in self._lacking_keys(sequence):
            self._prompts[key] = PromptPage(self._take(), key)
            self._hold(sequence, self._prompts[key])
        if start < sequence.shared_tokens:
            table = [page.number for page in sequence.prompt_pages]
            self.work.prompts.append(Span(sequence, table, start, sequence.shared_tokens))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """After `add_prompt`, give it pages for so many tokens in all."""
        table, full = sequence.table, sequence.full_prompt_pages
        if not table:
            table += [*(page.number for page in sequence.prompt_pages[:full]), self._take()]
            self.work.copy += [(page.number, table[full]) for page in sequence.prompt_pages[full:]]
            sequence.cached = sequence.shared_tokens
        while len(table) < pages_for(tokens):
            table.append(self._take())
        if sequence.cached < sequence.position:
            self.work.responses.append(Span(sequence, table, sequence.cached, sequence.position))
            sequence.cached = sequence.position

    def release(self, sequence: Sequence) -> None:
        for number in sequence.table[sequence.full_prompt_pages :]:
            heapq.heappush(self._returned, number)
        for page in sequence.prompt_pages:
            page.users -= 1
            if not page.users:
                del self._prompts[page.key]
                heapq.heappush(self._returned, page.number)
        sequence.prompt_pages, sequence.table, sequence.cached = [], [], 0

    def take_work(self) -> PageWork:
        work, self.work = self.work, PageWork()
        return work

    def _lacking_keys(self, sequence: Sequence) -> Iterator[Hashable]:
        """Each key is made once the sequence holds the page before it."""
        pages, end = sequence.prompt_pages, sequence.shared_tokens
        for start in range(len(pages) * PAGE_TOKENS, end, PAGE_TOKENS):
            ids = sequence.row.prompt[start : min(start + PAGE_TOKENS, end)]
            yield pages[-1] if pages else sequence.root, *ids

    def _hold(self, sequence: Sequence, page: PromptPage) -> None:
        page.users += 1
        sequence.prompt_pages.append(page)

    def _take(self) -> int:
        assert self.free
        if self._returned:
            number = heapq.heappop(self._returned)
        else:
            number, self._untouched = self._untouched, self._untouched + 1
        self.work.erase.append(number)
        return number
