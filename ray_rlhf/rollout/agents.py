"""Episodes that the user's agent plays, by calling the policy through an OpenAI-compatible API."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ray_rlhf.core.records import Episode, Failure, Task
from ray_rlhf.core.redaction import without_declared
from ray_rlhf.envs.agent import MODEL, Access
from ray_rlhf.envs.pool import CallFailed, WorkerPool
from ray_rlhf.rollout.agent_sequences import AgentSequences, OpenTurn, check_supported
from ray_rlhf.rollout.episodes import Episodes
from ray_rlhf.rollout.rows import Row
from ray_rlhf.serving.calls import ApiError, Completion, Deliver, ModelCall, wrong_key

_OUT_OF_TURNS = "max_turns_exceeded"
_AT_LIMIT = (_OUT_OF_TURNS, "context_length_exceeded")


@dataclass(eq=False)
class _Session:
    """One episode. The endpoint's thread only adds to `unanswered`."""

    index: int
    task: Task
    sequences: AgentSequences
    owner: "AgentEpisodes"
    key: str = field(default_factory=lambda: f"sk-{secrets.token_hex(24)}")
    unanswered: set["_Request"] = field(default_factory=set)
    rows: set[Row] = field(default_factory=set)  # those that may hold pages
    last_answer: float = field(default_factory=time.monotonic)
    turns: int = 0
    refusals: int = 0
    limit_reached: bool = False  # its latest call was refused at a limit on turns or tokens

    def seconds_left(self, timeout: float) -> float:
        """The agent's clock stops while it waits for the policy."""
        left = self.last_answer + timeout - time.monotonic()
        return max(left, 0.1) if self.unanswered else left


@dataclass(eq=False)
class _Request:
    session: _Session
    call: ModelCall
    deliver: Deliver
    turn: OpenTurn | None = None


class AgentBackend:
    """The endpoint's backend. A key names its episode, whose own thread then takes the call."""

    def __init__(self) -> None:
        self.sessions: dict[str | None, _Session] = {}

    def models(self, key: str | None) -> list[str]:
        if key not in self.sessions:
            raise wrong_key()
        return [MODEL]

    def submit(self, key: str | None, call: ModelCall, deliver: Deliver) -> Callable[[], None]:
        if not (session := self.sessions.get(key)):
            raise wrong_key()
        check_supported(call)
        request, owner = _Request(session, call, deliver), session.owner
        session.unanswered.add(request)
        owner.events.put(partial(owner.admit, request))
        return partial(owner.events.put, partial(owner.cancel, request))


class AgentEpisodes(Episodes):
    """Each agent runs in a process of its own, and each of its calls becomes a row's turn."""

    def __init__(
        self,
        tasks: dict[int, Task],
        pool: WorkerPool,
        backend: AgentBackend,
        base_url: str,
        new_sequences: Callable[[int, Task], AgentSequences],
    ) -> None:
        super().__init__()
        self.pool, self.settings = pool, pool.settings
        self.backend, self.base_url, self.new_sequences = backend, base_url, new_sequences
        self.unstarted = deque(tasks.items())
        self.running: set[_Session] = set()
        self.decoding: dict[Row, _Request] = {}
        self.placeholders: dict[Row, Episode] = {}

    @property
    def pending(self) -> bool:
        return bool(self.unstarted or self.running or self.placeholders or self.finished)

    def admit(self, request: _Request) -> None:
        session, most = request.session, self.settings.max_turns
        try:
            if session not in self.running:
                raise wrong_key()
            if session.turns >= most:
                message = f"The episode has used its {most} calls (env.max_turns)."
                raise ApiError(message, code=_OUT_OF_TURNS)
            call = replace(request.call, prompt=without_declared(request.call.prompt))
            request.turn = turn = session.sequences.begin(call)
        except ApiError as error:
            session.refusals += 1
            session.limit_reached = error.code in _AT_LIMIT
            self._answer(request, error)
            return
        session.turns, session.limit_reached = session.turns + 1, False
        self.decoding[turn.row] = request
        self.ready.append(turn.row)
        self.released.discard(turn.row)
        session.rows.add(turn.row)
        self._release_paused(session)

    def cancel(self, request: _Request) -> None:
        """The agent did not see these tokens, so they are not trained."""
        if (turn := request.turn) and request in request.session.unanswered:
            request.session.sequences.drop(turn)
            del self.decoding[turn.row]
            self.ready = [row for row in self.ready if row is not turn.row]
            request.session.rows.remove(turn.row)
            self.released.add(turn.row)
            self._answer(request, wrong_key())  # it is read only if the episode has ended

    def end_turn(self, row: Row) -> None:
        if row in self.placeholders:
            self._finish(row, self.placeholders.pop(row))
        elif request := self.decoding.pop(row, None):
            assert request.turn
            self._answer(request, request.session.sequences.end(request.turn))
            if self._is_decoding(request.session):
                self._release_paused(request.session)

    def abandon(self) -> None:
        for session in self.running:
            del self.backend.sessions[session.key]
        if self.running:
            self.pool.abandon()

    def _awaited(self) -> list[bool]:
        return [not session.turns for session in self.running if not self._is_decoding(session)]

    def _start(self) -> None:
        while self.unstarted and len(self.running) < self.pool.size:
            index, task = self.unstarted.popleft()
            session = _Session(index, task, self.new_sequences(index, task), self)
            self.running.add(session)
            self.backend.sessions[session.key] = session
            assert task.prompt.chat
            # They replace the columns of these names, as a conversation ends with its answer.
            given = {"prompt": task.prompt.content, "messages": task.prompt.chat.messages}
            playing = self.pool.submit_once(
                "the agent",
                "play",
                task.prompt.columns | given,
                task.prompt.images,
                Access(self.base_url, session.key, MODEL),
                task.group_seed,
                seconds_left=partial(session.seconds_left, self.settings.timeout),
            )
            playing.add_done_callback(partial(self._on_exit, session))

    def _on_exit(self, session: _Session, playing: Future[Any]) -> None:
        self.events.put(partial(self._end_episode, session, playing))

    def _is_decoding(self, session: _Session) -> bool:
        return any(row in self.decoding for row in session.rows)

    def _answer(self, request: _Request, answer: Completion | ApiError) -> None:
        session = request.session
        if session.refusals <= self.settings.max_turns:  # an agent may retry for ever
            session.last_answer = time.monotonic()
        session.unanswered.discard(request)
        request.deliver(answer)

    def _release_paused(self, session: _Session) -> None:
        """The episode's own call must never wait for pages that its other sequences hold."""
        for row in session.rows - self.decoding.keys():
            row.keeps_trunk, row.response_trunk = False, []
            session.rows.remove(row)
            self.released.add(row)

    def _end_episode(self, session: _Session, playing: Future[Any]) -> None:
        del self.backend.sessions[session.key]
        self.running.remove(session)
        for request in [self.decoding[row] for row in session.rows if row in self.decoding]:
            self.cancel(request)
        self.released |= session.rows
        episode, sequences = _record(session, playing), session.sequences
        if sequences.answered:
            self._finish(sequences.answered[-1].row, episode)
            return
        # The learner needs a token from each sample.
        row = sequences.new_row(episode.prompt_ids, session.task.prompt.images, 0)
        row.begin_turn([], 1)
        self.placeholders[row] = episode
        self.ready.append(row)


def _record(session: _Session, playing: Future[Any]) -> Episode:
    prompt, sequences = session.task.prompt, session.sequences
    episode = Episode(prompt.ids, prompt.content, [(0, 1)], sequences.transcript)
    episode.sequences, episode.errors = sequences.records(), session.refusals
    episode.tool_calls = sum(len(message.get("tool_calls", ())) for message in episode.messages)
    if episode.sequences:
        episode.prompt_ids, _, episode.spans, *_ = episode.sequences[-1]
        episode.truncated = session.limit_reached or not sequences.answered[-1].row.ended
    try:
        result = playing.result()
    except CallFailed as failed:
        if session.limit_reached and episode.sequences and failed.kind == "raised":
            episode.interrupted = True
        else:
            episode.failure = Failure(str(failed), failed.kind == "timeout", False)
            episode.errors += failed.kind != "timeout"
    else:
        if not episode.sequences:
            cause = "had no call answered" if session.refusals else "never called the model"
            episode.failure = Failure(f"the agent {cause}", False, False)
        elif isinstance(result, str):
            episode.answer = result
            if result.strip() != episode.messages[-1]["content"].strip():
                episode.messages.append({"role": "assistant", "content": result})
        else:
            episode.reward = result
    episode.truncated |= bool(episode.failure)
    return episode
