"""Running a request's episodes side by side: those that are not waiting for a call decode."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from typing import Any

from ray_rlhf.config.limits import Limits
from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core.records import Episode, Request, Response, Task
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.episode import EpisodeRunner, Play, Turn
from ray_rlhf.envs.pool import CallFailed, EnvProcess, WorkerPool
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.rollout.uniforms import Uniforms

# An idle sampler that gets one answer waits this long for more, to prefill them together.
_GATHER_SECONDS = 0.05
_GATHER_RESETS_SECONDS = 1.0  # prompts share their prefixes best if they come at once


@dataclass(eq=False)
class _Running:
    index: int
    play: Play
    worker: EnvProcess | None
    row: Row | None = None


class Episodes:
    """The decoder gives it each row whose turn has ended, and polls it for rows that can go on.

    `new_row` makes a task's row from its prompt, and `read_turn` detokenises a row's last turn.
    """

    def __init__(
        self,
        tasks: dict[int, Task],
        pool: WorkerPool,
        new_runner: Callable[[EnvProcess | None, Task], EpisodeRunner],
        new_row: Callable[[int, list[int]], Row],
        read_turn: Callable[[Row], Response],
    ) -> None:
        self.pool = pool
        self.new_runner = new_runner
        self.new_row = new_row
        self.read_turn = read_turn
        groups = groupby(tasks.items(), lambda item: item[1].group_seed)
        self.unstarted = deque(deque(members) for _, members in groups)
        self.running: dict[int, _Running] = {}
        self.answers: SimpleQueue[tuple[_Running, Future[Any]]] = SimpleQueue()
        self.calling: set[_Running] = set()
        self.ready: list[Row] = []
        self.finished: dict[Row, Episode] = {}

    @property
    def pending(self) -> bool:
        return bool(self.unstarted or self.running or self.finished)

    def end_turn(self, row: Row) -> None:
        self._resume(self.running[row.index], self.read_turn(row))

    def poll(self, idle: bool) -> list[Row]:
        """The rows that have a turn to write, in order. If `idle`, this waits for some."""
        self._start()
        while idle and self.calling and not (self.ready or self.finished):
            self._receive(*self.answers.get())
        starting = idle and bool(self.ready) and not any(row.ids for row in self.ready)
        resetting = starting and any(not episode.row for episode in self.calling)
        patience = _GATHER_RESETS_SECONDS if resetting else _GATHER_SECONDS * idle
        deadline = time.monotonic() + patience
        with suppress(Empty):
            while self.calling:
                self._receive(*self.answers.get(timeout=max(deadline - time.monotonic(), 0)))
        ready, self.ready = sorted(self.ready, key=lambda row: row.index), []
        return ready

    def turn_by_turn(
        self, decode: Callable[[list[Row]], Iterator[tuple[list[Row], int]]]
    ) -> Iterator[int]:
        """For a decoder whose KV cache cannot carry over: each turn prefills the whole episode."""
        while self.pending:
            ready, turns = {row.index: row for row in self.poll(idle=True)}, []
            for index, row in ready.items():
                ids, uniforms = row.prompt + row.ids, row.uniforms.after(len(row.logprobs))
                turns.append(Row(index, ids, ids, uniforms, False, row.room, row.sampling))
            for finished, steps in decode(turns):
                for turn in finished:
                    row = ready[turn.index]
                    row.ids += turn.ids
                    row.logprobs += turn.logprobs
                    row.ended = turn.ended
                    row.padded |= turn.padded
                    row.preemptions += turn.preemptions
                    self.end_turn(row)
                yield steps
            yield 0

    def independently(self, start_turn: Callable[[Row], Future[Response]]) -> Iterator[None]:
        """For a server, where a turn is one more call to wait for. Yields after each answer."""
        while self.pending:
            self._start()
            while self.ready:
                row = self.ready.pop(0)
                self._wait_for(self.running[row.index], start_turn(row))
            self._receive(*self.answers.get())
            yield

    def take_finished(self) -> dict[Row, Episode]:
        finished, self.finished = self.finished, {}
        return finished

    def _start(self) -> None:
        """An episode with state needs a worker. A group starts together, to share its prompt."""
        holds = self.pool.settings.has_state
        while self.unstarted:
            group, free = self.unstarted[0], self.pool.size - len(self.running)
            if holds and free < (len(group) if len(group) <= self.pool.size else 1):
                return
            index, task = group.popleft()
            if not group:
                self.unstarted.popleft()
            worker = self.pool.acquire() if holds else None
            self.running[index] = _Running(index, self.new_runner(worker, task).play(), worker)
            self._resume(self.running[index], None)

    def _wait_for(self, episode: _Running, call: Future[Any]) -> None:
        self.calling.add(episode)
        call.add_done_callback(lambda done: self.answers.put((episode, done)))

    def _receive(self, episode: _Running, answer: Future[Any]) -> None:
        self.calling.remove(episode)
        failure = answer.exception()
        self._resume(episode, failure if isinstance(failure, CallFailed) else answer.result())

    def _resume(self, episode: _Running, value: Any) -> None:
        """Run the episode until it next has to wait."""
        play = episode.play
        try:
            wanted = play.throw(value) if isinstance(value, CallFailed) else play.send(value)
        except StopIteration as end:
            assert episode.row
            self.finished[episode.row] = end.value
            del self.running[episode.index]
            if episode.worker:
                self.pool.release(episode.worker)
            return
        if not isinstance(wanted, Turn):
            self._wait_for(episode, wanted)
            return
        first = episode.row is None
        episode.row = episode.row or self.new_row(episode.index, wanted.ids)
        episode.row.begin_turn([] if first else wanted.ids, wanted.room)
        self.ready.append(episode.row)


class EpisodeSource:
    """What a sampler keeps for its episodes."""

    def __init__(
        self, spec: SamplerSpec, pool: WorkerPool, stop_criteria: StopCriteria, limits: Limits
    ) -> None:
        assert spec.episodes
        self.spec, self.sampling = spec.episodes, spec.sampling
        self.pool, self.stop_criteria = pool, stop_criteria
        tokenizer = stop_criteria.detokenizer.tokenizer
        self.codec = EpisodeCodec(
            self.spec.env, self.spec.data, tokenizer, stop_criteria.end_tokens
        )
        self.limits = limits
        pool.ensure_started()

    @contextmanager
    def start(
        self,
        request: Request,
        wanted: Iterable[int],
        keeps_trunk: Callable[[], bool] = lambda: False,
    ) -> Iterator[Episodes]:
        """The request's `wanted` episodes. Those that are unfinished after the block are ended."""
        assert request.tasks
        self.pool.ensure_started()
        sampling = replace(self.sampling, temperature=request.temperature)
        limits = self.limits.with_response(request.max_new_tokens)
        spec = replace(self.spec, turn_tokens=request.max_new_tokens or self.spec.turn_tokens)

        def new_row(index: int, prompt: list[int]) -> Row:
            uniforms = Uniforms(request.seeds[index])
            return Row(index, prompt, prompt, uniforms, keeps_trunk(), 0, sampling, multi_turn=True)

        def new_runner(worker: EnvProcess | None, task: Task) -> EpisodeRunner:
            limit = limits.longest(len(task.prompt.ids))
            return EpisodeRunner(spec, self.codec, self.pool, worker, task, limit)

        tasks = {index: request.tasks[index] for index in sorted(wanted)}
        read_turn = partial(last_turn, stop_criteria=self.stop_criteria)
        episodes = Episodes(tasks, self.pool, new_runner, new_row, read_turn)
        try:
            yield episodes
        finally:
            if episodes.running:
                self.pool.abandon()


def with_episode(turn: Response, row: Row, episode: Episode) -> Response:
    """The whole episode's tokens, with the last turn's text."""
    ended = not episode.truncated
    response = replace(turn, ids=row.ids, logprobs=row.logprobs, ended=ended, episode=episode)
    turns = [message for message in episode.messages if message["role"] == "assistant"]
    if turns and "tool_calls" in turns[-1]:  # a call's arguments are no answer
        return replace(
            response, text=turns[-1]["content"], with_specials=None, starts_in_reasoning=False
        )
    return response
