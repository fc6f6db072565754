"""Trials that share one set of workers: they sample in one batch, and learn in turn.

Each trial runs its ordinary loop in a greenlet, so only one runs at a time and their order is
always the same. A trial that asks for samples is paused, until all the others have asked too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from ray_rlhf.cluster import Executor, Observer
from ray_rlhf.cluster.workers import Workers
from ray_rlhf.core.errors import NeighbourFailed, RunError, WorkerLost, first_line
from ray_rlhf.core.records import Finished, Request, Response, Sample, Scores, Snapshot, Trials
from ray_rlhf.planning.batching import BatchPlan
from ray_rlhf.planning.plan import Plan


class _Sampled(NamedTuple):
    responses: list[list[Response]]  # for each request
    # The trial's shares of what the whole batch took.
    decode_steps: int
    seconds: float


@dataclass(eq=False)
class _Ask:
    trial: "TrialWorkers"
    requests: list[Request]  # one for each sampler, or for only the first ones
    answer: _Sampled | Exception | None = None


class TrialBatch:
    """An `Executor` for up to `plan.size` trials at once, on the workers of another.

    Those run the plan's `host`, which never learns. Its sampler has room for every trial's adapter.
    """

    def __init__(self, executor: Executor, plan: BatchPlan, logs: Path, observer: Observer) -> None:
        self.executor, self.plan, self.logs, self.observer = executor, plan, logs, observer
        self.hardware, self.gpus = executor.hardware, executor.gpus
        self.host: Workers | None = None
        self._numbers, self._asks, self._alone = count(1), list[_Ask](), False

    def run(self, job: Callable[[], None]) -> None:
        """Run `job` once for each place in the batch. Each may train one trial after another."""
        places = [greenlet(job) for _ in range(self.plan.size)]
        try:
            while places:
                for place in places:
                    place.switch()
                places = [place for place in places if not place.dead]
                asks, self._asks = self._asks, []
                self._answer(asks)
        except BaseException:
            for place in filter(None, places):  # so that they let go of their folders
                with suppress(KeyboardInterrupt):
                    place.throw(KeyboardInterrupt)
            self._stop_host(clean=False)
            raise
        self._stop_host(clean=True)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """In the block, a trial that asks for samples does not wait for the others."""
        self._alone = True
        try:
            yield
        finally:
            self._alone = False

    def resolve(self, plan: Plan, check: Callable[[], None]) -> Plan:
        return self.plan.of_trial(plan)

    def start_host(self) -> Workers:
        """The workers that the trials share, which are started unless they are up."""
        if not (self.host and self.host.sound):
            self._stop_host(clean=False)
            self.host = self.executor.start(self.plan.host, None, self.logs, self.observer)
        return self.host

    def start(self, plan: Plan, start: Snapshot | None, logs: Path, observer: Observer) -> Workers:
        host, number = self.start_host(), next(self._numbers)
        return TrialWorkers(self, host, number, host.add_trial(number, plan, start))

    def release(self, last: bool = False) -> None:
        """The workers are the other executor's."""

    def sample(self, trial: "TrialWorkers", requests: list[Request]) -> _Sampled:
        ask, parent = _Ask(trial, requests), getcurrent().parent
        if self._alone or not parent:
            self._answer([ask])
        else:
            self._asks.append(ask)
            parent.switch()
        if isinstance(ask.answer, Exception):
            raise ask.answer
        assert ask.answer
        return ask.answer

    def _answer(self, asks: list[_Ask]) -> None:
        """An error does not say whose it is. So each then tries alone, and fails only by itself."""
        for ask in asks:
            ask.answer = None if ask.trial.sound else NeighbourFailed()
        if not (asks := [ask for ask in asks if not ask.answer]):
            return
        try:
            for ask, sampled in zip(asks, self._sample_together(asks), strict=True):
                ask.answer = sampled
        except Exception as error:
            for ask in asks:
                if not asks[1:] or isinstance(error, WorkerLost):
                    ask.answer = error
                elif ask.trial.sound:
                    self._answer([ask])
                else:  # this counts as a restart, or the same fault could come for ever
                    ask.answer = WorkerLost(f"its batch failed to sample ({first_line(error)})")

    def _sample_together(self, asks: list[_Ask]) -> list[_Sampled]:
        assert self.host
        began, trials = perf_counter(), tuple(ask.trial.number for ask in asks)
        requests = [
            _joined({slot: ask.requests[at] for slot, ask in enumerate(asks) if ask.requests[at:]})
            for at in range(max(len(ask.requests) for ask in asks))
        ]
        # In chunks of a trial's size, since a learner fetches a chunk's trunk outputs whole.
        size = max(len(request.prompts) for ask in asks for request in ask.requests)
        weights = self.host.weights(Trials(trials, self.plan.size))
        streams = self.host.start_sampling(weights, requests, size)
        responses, steps = _read(streams, [len(request.prompts) for request in requests], size)
        seconds = (perf_counter() - began) / len(asks)
        return [
            _Sampled(
                [
                    list(islice(own, len(request.prompts)))
                    for request, own in zip(ask.requests, responses, strict=False)
                ],
                (steps + slot) // len(asks),
                seconds,
            )
            for slot, ask in enumerate(asks)
        ]

    def _stop_host(self, clean: bool) -> None:
        if host := self.host:
            self.host = None
            with suppress(RunError):
                host.close(clean)


class TrialWorkers(Workers):
    """One trial's own learner and scorer, and its share of the host's samplers."""

    def __init__(self, batch: TrialBatch, host: Workers, number: int, own: Workers) -> None:
        super().__init__(host.sampler_count, host.sampler_count)
        self.batch, self.host, self.number, self.own = batch, host, number, own
        self._waited = 0.0

    @property
    def sound(self) -> bool:
        return self.batch.host is self.host and self.host.sound and self.own.sound

    def clock(self) -> float:
        """It stands still while other trials work, and takes an equal share of their sampling."""
        return perf_counter() - self._waited

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        return self._own_if_sound().start_scoring(chunk, number, step, evaluating)

    def add_trial(self, number: int, plan: Plan, start: Snapshot | None) -> Workers:
        return self.host.add_trial(number, plan, start)

    def close(self, clean: bool = True) -> None:
        """Even after an error of its own, the workers are fit for the other trials."""
        if self.batch.host is self.host and self.host.sound:
            self.own.close()

    def _serve(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
        return self._own_if_sound().stream(method, *arguments)

    def _own_if_sound(self) -> Workers:
        """Workers that another trial took down would raise that trial's error."""
        if not self.sound:
            raise NeighbourFailed
        return self.own

    def _export_weights(self, version: int) -> None:
        """The host takes the latest, since a trial with stale samples is never in a batch."""

    def _start_samplers(
        self, weights: None, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        began = perf_counter()
        responses, steps, seconds = self.batch.sample(self, requests)
        self._waited += perf_counter() - began - seconds
        chunked = partial(_in_chunks, size=size)
        return [chunked(own, 0 if at else steps) for at, own in enumerate(responses)]


def _joined(requests: dict[int, Request]) -> Request:
    """One sampler's request, from those of the trials in these slots."""
    rows = [(slot, own, at) for slot, own in requests.items() for at in range(len(own.prompts))]
    return replace(
        next(iter(requests.values())),
        prompts=[own.prompts[at] for _, own, at in rows],
        seeds=[own.seeds[at] for _, own, at in rows],
        images=[own.images_of(at) for _, own, at in rows],
        trials=[(slot, own.temperature) for slot, own, _ in rows],
        cache_bytes=sum(own.cache_bytes for own in requests.values()),
    )


def _read(
    streams: Sequence[Iterator[Finished]], totals: list[int], size: int
) -> tuple[list[Iterator[Response]], int]:
    """Each sampler's responses, and all their decode steps. Ranks send their chunks in turn."""
    responses, steps = [list[Response]() for _ in streams], 0
    for start in range(0, max(totals), size):
        for stream, own, total in zip(streams, responses, totals, strict=True):
            if start < total:
                finished = next(stream)
                own += finished.responses.values()
                steps += finished.decode_steps
    for stream in streams:  # run each to its end, so that its sampler cleans up
        next(stream, None)
    return list(map(iter, responses)), steps


def _in_chunks(responses: list[Response], steps: int, size: int) -> Iterator[Finished]:
    for start in range(0, len(responses), size):
        yield Finished(
            dict(enumerate(responses[start : start + size], start)), 0 if start else steps
        )
