"""Which pages of the KV cache each row holds. Rows share the pages of a common prefix.

A hybrid's row also holds a slot for its recurrent state. That state is known only at a prompt's
end, so its rows share pages only if their whole prompts are the same.
"""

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
    # Only of a hybrid's last page: the slot of the state after it, and the users that have a copy.
    state: int = 0
    started: int = 0


@dataclass(eq=False)
class Sequence:
    """A row in the engine. Its last token is never prefilled: it is the next step's input.

    If the rest of the prompt ends within a page, the row's own pages start with a copy of that.
    """

    row: Row
    arrival: int
    root: Hashable  # all that its keys depend on beside its tokens, such as its adapter's version
    prompt_key: tuple[int, ...]  # its prompt's ids, which tell its images apart too
    prompt_pages: list[PromptPage] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # the prompt's full pages, and then its own
    cached: int = 0  # tokens
    recorded: int = 0  # the position up to which the row has its trunk's output
    state: int = 0  # the slot of a hybrid's recurrent state, after the `cached` tokens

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
    state: int = 0  # the slot that has the recurrent state before them, and gets the one after

    @property
    def pages(self) -> list[int]:
        """Those that hold its tokens."""
        return self.table[self.start // PAGE_TOKENS : pages_for(self.end)]


@dataclass
class PageWork:
    """What must be done to the cache before the next decode step, in this order."""

    erase: list[int] = field(default_factory=list)
    erase_states: list[int] = field(default_factory=list)
    prompts: list[Span] = field(default_factory=list)
    copy: list[tuple[int, int]] = field(default_factory=list)
    copy_states: list[tuple[int, int]] = field(default_factory=list)
    responses: list[Span] = field(default_factory=list)  # observations, and preempted rows' tokens


class PageAllocator:
    """Hands out the lowest free pages. Page 0 and slot 0 are kept for padding rows to write to."""

    def __init__(self, pages: int, states: int = 0) -> None:
        self.pages, self.states, self.work = pages, states, PageWork()
        self._free_states = list(range(1, states))
        self._prompt_states: dict[int, list[PromptPage]] = {}  # by slot, the oldest first
        self._untouched = 1  # no page from here on has been used
        self._returned: list[int] = []
        self._prompts: dict[Hashable, PromptPage] = {}

    @property
    def free(self) -> int:
        return self.pages - self._untouched + len(self._returned)

    def has_states_for(self, sequence: Sequence, to_decode: bool) -> bool:
        """Whether there are slots for its prompt's state, and with `to_decode` for its own."""
        prompt = len(sequence.prompt_pages) < pages_for(sequence.shared_tokens)
        lacking = prompt + (to_decode and not sequence.state) - len(self._free_states)
        return not self.states or lacking <= 0 or lacking <= len(self._unwanted_states())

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
            if state := self._take_state():
                sequence.prompt_pages[-1].state = state
                self._prompt_states[state] = sequence.prompt_pages
            self.work.prompts.append(Span(sequence, table, start, sequence.shared_tokens, state))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """After `add_prompt`, give it pages for so many tokens in all."""
        table, full = sequence.table, sequence.full_prompt_pages
        if not table:
            table += [*(page.number for page in sequence.prompt_pages[:full]), self._take()]
            self.work.copy += [(page.number, table[full]) for page in sequence.prompt_pages[full:]]
            sequence.cached = sequence.shared_tokens
            self._start_state(sequence)
        while len(table) < pages_for(tokens):
            table.append(self._take())
        if sequence.cached < sequence.position:
            span = Span(sequence, table, sequence.cached, sequence.position, sequence.state)
            self.work.responses.append(span)
            sequence.cached = sequence.position

    def release(self, sequence: Sequence) -> None:
        for number in sequence.table[sequence.full_prompt_pages :]:
            heapq.heappush(self._returned, number)
        if sequence.state:
            heapq.heappush(self._free_states, sequence.state)
            for page in sequence.prompt_pages[-1:]:
                page.started -= 1
        for page in sequence.prompt_pages:
            page.users -= 1
            if not page.users:
                self._forget(page)
                heapq.heappush(self._returned, page.number)
        sequence.prompt_pages, sequence.table, sequence.cached, sequence.state = [], [], 0, 0

    def take_work(self) -> PageWork:
        work, self.work = self.work, PageWork()
        return work

    def _lacking_keys(self, sequence: Sequence) -> Iterator[Hashable]:
        """Each key is made once the sequence holds the page before it."""
        pages, end = sequence.prompt_pages, sequence.shared_tokens
        for start in range(len(pages) * PAGE_TOKENS, end, PAGE_TOKENS):
            ids = sequence.prompt_key[start : min(start + PAGE_TOKENS, end)]
            yield pages[-1] if pages else sequence.root, *ids

    def _hold(self, sequence: Sequence, page: PromptPage) -> None:
        page.users += 1
        sequence.prompt_pages.append(page)

    def _forget(self, page: PromptPage) -> None:
        """No more rows will share it."""
        if self._prompts.get(page.key) is page:
            del self._prompts[page.key]
        if page.state:
            del self._prompt_states[page.state]
            heapq.heappush(self._free_states, page.state)
            page.state = 0

    def _start_state(self, sequence: Sequence) -> None:
        sequence.state = self._take_state()
        if sequence.state and sequence.prompt_pages:
            last = sequence.prompt_pages[-1]
            last.started += 1
            self.work.copy_states.append((last.state, sequence.state))
        elif sequence.state:
            self.work.erase_states.append(sequence.state)

    def _unwanted_states(self) -> list[list[PromptPage]]:
        """The prompts whose rows so far all have their copies of its state."""
        copied = {source for source, _ in self.work.copy_states}
        return [
            pages
            for state, pages in self._prompt_states.items()
            if pages[-1].started == pages[-1].users and state not in copied
        ]

    def _take_state(self) -> int:
        """0 if the model has no states."""
        if self.states and not self._free_states:
            for page in self._unwanted_states()[0]:
                self._forget(page)
        return heapq.heappop(self._free_states) if self.states else 0

    def _take(self) -> int:
        assert self.free
        if self._returned:
            number = heapq.heappop(self._returned)
        else:
            number, self._untouched = self._untouched, self._untouched + 1
        self.work.erase.append(number)
        return number
