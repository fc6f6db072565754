"""Running a request's episodes side by side: those that are not waiting for a call decode."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ray_rlhf.core.records import Episode, Response
from ray_rlhf.rollout.rows import Row

# An idle sampler that gets one answer waits this long for more, to prefill them together.
_GATHER_SECONDS = 0.05
_GATHER_PROMPTS_SECONDS = 1.0  # prompts share their prefixes best if they come at once


class Episodes(ABC):
    """The decoder gives it each row whose turn has ended, and polls it for rows that can go on.

    Other threads only put functions in `events`, which the decoder's thread then calls.
    """

    def __init__(self) -> None:
        self.events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.ready: list[Row] = []
        self.released: set[Row] = set()
        self.finished: dict[Row, Episode] = {}

    @property
    @abstractmethod
    def pending(self) -> bool:
        """Whether any episode has yet to be taken."""

    @abstractmethod
    def end_turn(self, row: Row) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """End the episodes that are unfinished."""

    @abstractmethod
    def _start(self) -> None:
        """Start the episodes that there is room for."""

    @abstractmethod
    def _awaited(self) -> list[bool]:
        """For each episode that waits for the user's code, whether it has yet to give a prompt."""

    def poll(self, idle: bool) -> list[Row]:
        """The rows that have a turn to write, in order. If `idle`, this waits for some."""
        self._start()
        while idle and self._awaited() and not (self.ready or self.finished or self.released):
            self.events.get()()
        starting = idle and bool(self.ready) and not any(row.ids for row in self.ready)
        gathers_prompts = starting and any(self._awaited())
        patience = _GATHER_PROMPTS_SECONDS if gathers_prompts else _GATHER_SECONDS * idle
        deadline = time.monotonic() + patience
        with suppress(Empty):
            while True:
                left = deadline - time.monotonic()
                self.events.get(timeout=left if left > 0 and self._awaited() else 0)()
        ready, self.ready = sorted(self.ready, key=lambda row: row.index), []
        return ready

    def turn_by_turn(
        self, decode: Callable[[list[Row]], Iterator[tuple[list[Row], int]]]
    ) -> Iterator[int]:
        """For a decoder whose KV cache cannot carry over: each turn prefills the whole episode."""
        while self.pending:
            turns = {}
            for row in self.poll(idle=True):
                ids, uniforms = row.prompt + row.ids, row.uniforms.after(len(row.logprobs))
                turn = Row(row.index, ids, ids, uniforms, False, row.room, row.sampling)
                turn.images, turns[turn] = row.images, row
            for finished, steps in decode(list(turns)):
                for turn in finished:
                    row = turns[turn]
                    row.ids += turn.ids
                    row.logprobs += turn.logprobs
                    row.kept += turn.kept
                    row.ended = turn.ended
                    row.padded |= turn.padded
                    row.preemptions += turn.preemptions
                    self.end_turn(row)
                yield steps
            self.released.clear()
            yield 0

    def independently(self, start_turn: Callable[[Row], Future[Response]]) -> Iterator[None]:
        """For a server, where a turn is one more call to wait for. Yields after each answer."""

        def end_turn(row: Row, turn: Future[Any]) -> None:
            turn.result()
            self.end_turn(row)

        def queue_end(row: Row, turn: Future[Any]) -> None:
            self.events.put(partial(end_turn, row, turn))

        while self.pending:
            self._start()
            while self.ready:
                row = self.ready.pop(0)
                start_turn(row).add_done_callback(partial(queue_end, row))
            self.events.get()()
            self.released.clear()
            yield

    def take_released(self) -> set[Row]:
        """The rows whose pages are no longer wanted."""
        released, self.released = self.released, set()
        return released

    def take_finished(self) -> dict[Row, Episode]:
        finished, self.finished = self.finished, {}
        return finished

    def _finish(self, row: Row, episode: Episode) -> None:
        self.finished[row] = episode
        self.released.add(row)


def with_episode(turn: Response, row: Row, episode: Episode) -> Response:
    """The whole episode's tokens, with the last turn's text or else an agent's answer."""
    logprobs = [value for sequence in episode.sequences[:-1] for value in sequence.logprobs]
    logprobs, ended = logprobs + row.logprobs, not episode.truncated
    response = replace(turn, ids=row.ids, logprobs=logprobs, ended=ended, episode=episode)
    turns = [message for message in episode.messages if message["role"] == "assistant"]
    text = episode.answer
    if text is None and turns and "tool_calls" in turns[-1]:  # a call's arguments are no answer
        text = turns[-1]["content"]
    if text is None:
        return response
    return replace(response, text=text, with_specials=None, starts_in_reasoning=False)
