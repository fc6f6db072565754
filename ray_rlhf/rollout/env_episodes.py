"""Episodes whose loop is ours: we call the tools and the environment between the turns."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Response, Task
from ray_rlhf.envs.episode import EpisodeRunner, Play, Turn
from ray_rlhf.envs.pool import CallFailed, EnvProcess, WorkerPool
from ray_rlhf.rollout.episodes import Episodes
from ray_rlhf.rollout.rows import Row


@dataclass(eq=False)
class _Running:
    index: int
    play: Play
    worker: EnvProcess | None
    row: Row | None = None


class EnvEpisodes(Episodes):
    """`new_row` makes a task's row from its prompt, and `read_turn` decodes a row's last turn."""

    def __init__(
        self,
        tasks: dict[int, Task],
        pool: WorkerPool,
        new_runner: Callable[[EnvProcess | None, Task], EpisodeRunner],
        new_row: Callable[[int, list[int], Images], Row],
        read_turn: Callable[[Row], Response],
    ) -> None:
        super().__init__()
        self.tasks, self.pool = tasks, pool
        self.new_runner = new_runner
        self.new_row = new_row
        self.read_turn = read_turn
        groups = groupby(tasks.items(), lambda item: item[1].group_seed)
        self.unstarted = deque(deque(members) for _, members in groups)
        self.running: dict[int, _Running] = {}
        self.calling: set[_Running] = set()

    @property
    def pending(self) -> bool:
        return bool(self.unstarted or self.running or self.finished)

    def end_turn(self, row: Row) -> None:
        self._resume(self.running[row.index], self.read_turn(row))

    def abandon(self) -> None:
        if self.running:
            self.pool.abandon()

    def _awaited(self) -> list[bool]:
        return [not episode.row for episode in self.calling]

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
        call.add_done_callback(lambda done: self.events.put(partial(self._receive, episode, done)))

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
            self._finish(episode.row, end.value)
            del self.running[episode.index]
            if episode.worker:
                self.pool.release(episode.worker)
            return
        if not isinstance(wanted, Turn):
            self._wait_for(episode, wanted)
            return
        first, images = episode.row is None, self.tasks[episode.index].prompt.images
        episode.row = episode.row or self.new_row(episode.index, wanted.ids, images)
        episode.row.begin_turn([] if first else wanted.ids, wanted.room)
        self.ready.append(episode.row)
