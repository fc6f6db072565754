"""The training loop. An online step samples, scores and learns; an offline step only learns.

Every rank runs the loop. It writes no files: rank 0 yields events, and the driver stores them.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from ray_rlhf import notices
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.to_specs import learner_spec, sampler_spec
from ray_rlhf.data.shuffling import Purpose, mixed_rows_at, rows_at
from ray_rlhf.errors import InputError, OutOfMemory
from ray_rlhf.models.saving import save_result
from ray_rlhf.records import (
    PIECE_BYTES,
    BestSent,
    Command,
    Event,
    FilePiece,
    LoggedSample,
    Metrics,
    Notice,
    Prompt,
    ResultSent,
    Snapshot,
    StepResult,
    is_evaluated,
)
from ray_rlhf.training.best import criterion_of
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.colocated import ColocatedSamplers
from ray_rlhf.training.dynamic_sampling import with_useful_groups
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.evaluation import evaluate
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.metrics import samples_to_log, step_metrics
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.rollouts import Pending, Rollouts, ScoredBatch
from ray_rlhf.training.state import State
from ray_rlhf.training.workers import Workers

StepOutput = tuple[Metrics, list[LoggedSample]]


def online_step(
    plan: Plan, learner: Learner, rollouts: Rollouts, pending: dict[int, Pending], step: int
) -> StepOutput:
    """Step t is always sampled from the weights after step t - 1 - `max_staleness`."""
    config, lag = plan.config, plan.config.rollout.max_staleness
    for due in range(step, min(step + lag, not_auto(config.train.steps)) + 1):
        if due not in pending:
            prompts = _grouped(plan, _rows(plan, due))
            pending[due] = rollouts.submit(learner.weights(max(due - 1 - lag, 0)), prompts, due)
    drawn = rollouts.result(pending.pop(step), step)
    batch, metrics = _refilled(plan, learner, rollouts, drawn, step)

    began, scores = perf_counter(), batch.scores
    failed = [cause is not None for cause in scores.failures]
    metrics |= learner.learn(batch.samples, scores.total, batch.version, scores.teacher, failed)
    seconds, tokens = perf_counter() - began, sum(len(one.tokens.ids) for one in batch.samples)

    metrics |= batch.timings | {"time/learn": seconds, "learn/tokens_per_second": tokens / seconds}
    # Of the samples as they were first drawn, since dynamic sampling would bias the rewards.
    metrics |= step_metrics(drawn.samples, drawn.scores, config.group_size)
    return metrics, samples_to_log(config, drawn.samples, drawn.scores)


def _refilled(
    plan: Plan, learner: Learner, rollouts: Rollouts, batch: ScoredBatch, step: int
) -> tuple[ScoredBatch, Metrics]:
    """Dynamic sampling. Its prompts come from a shuffle of their own, so it has no state."""
    settings = plan.config.algorithm
    assert isinstance(settings, OnlineSettings)
    if not settings.dynamic_sampling:
        return batch, {}

    def draw(number: int, count: int) -> ScoredBatch:
        rows = _rows(plan, (step - 1) * settings.dynamic_rounds + number, Purpose.REFILL_ORDER)
        weights, prompts = learner.weights(batch.version), _grouped(plan, rows[:count])
        return rollouts.result(rollouts.submit(weights, prompts, step, refill=number))

    return with_useful_groups(batch, plan.config.group_size, settings.dynamic_rounds, draw)


def offline_step(plan: Plan, learner: Learner, step: int) -> StepOutput:
    examples, began = _rows(plan, step), perf_counter()
    metrics = learner.learn_examples(examples)
    return metrics | {"learn/tokens_per_second": metrics["tokens"] / (perf_counter() - began)}, []


def run(
    plan: Plan,
    workers: Workers,
    start: Snapshot | None = None,
    next_command: Callable[[], Command] = lambda: "go",
    ranks: Ranks = SINGLE_RANK,
) -> Iterator[Event]:
    """Yield each step's result, the checkpoints and, unless paused first, the trained model."""
    try:
        yield from _run(plan, workers, start, next_command, ranks)
    except torch.OutOfMemoryError:  # ZeRO's state is unknown after half a backward pass
        raise OutOfMemory("the learner ran out of GPU memory") from None


def _run(
    plan: Plan,
    workers: Workers,
    start: Snapshot | None,
    next_command: Callable[[], Command],
    ranks: Ranks,
) -> Iterator[Event]:
    config, learner = plan.config, _build_learner(plan, start, ranks)
    shares_weights = "rollout" in config.roles and not config.rollout.workers
    colocated = ColocatedSamplers(learner, sampler_spec(config)) if shares_weights else None
    with ExitStack() as stack:
        stack.enter_context(closing(learner.engine))
        if colocated:
            stack.enter_context(closing(colocated))
        rollouts = stack.enter_context(closing(Rollouts(config, workers, ranks, colocated)))
        ranks.broadcast(workers.load)
        loop = _Loop(plan, learner, rollouts, start)
        try:
            paused = yield from loop.train(next_command)
        except Exception:
            yield from loop.save_after_error()
            raise
        if not paused:
            yield from _export(learner.engine, plan.base_name, ResultSent())


class _Loop:
    """The remaining steps, with their evaluations, best steps and checkpoints."""

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        rollouts: Rollouts,
        start: Snapshot | None,
    ) -> None:
        self.plan, self.learner, self.rollouts, self.ranks = plan, learner, rollouts, rollouts.ranks
        self.criterion, self.saved = criterion_of(plan), learner.step
        # `unevaluated` is the step that is being evaluated. Step 0 is the one before training.
        self.best, self.unevaluated = self.ranks.broadcast(
            lambda: (start.best, start.unevaluated) if start else (None, StepResult(0, {}, [], []))
        )
        self.all_raised = False

    def train(self, next_command: Callable[[], Command]) -> Generator[Event, None, bool]:
        """Returns true if it was paused before the last step."""
        last, every = (
            not_auto(self.plan.config.train.steps),
            self.plan.config.train.checkpoint_every,
        )
        if self.ranks.broadcast(next_command) == "finish":
            return False
        for result in self._steps():
            yield from self._report(result)
            step, command = result.step, self.ranks.broadcast(next_command)
            if command == "finish" and self.plan.data.held_out and not is_evaluated(result.metrics):
                yield from self._report(self._evaluated(result))  # it replaces the step's record
            if command != "go" or step == last or (every and step % every == 0):
                yield from self._save()
            if command != "go":
                return command == "pause" and step < last
        return False

    def save_after_error(self) -> Iterator[Event]:
        """Save, unless an update may be half done, or other ranks may wait in a collective."""
        alone = self.ranks.world_size == 1 and self.learner.engine.stage < 3
        if self.rollouts.failed or self.all_raised or (alone and self.unevaluated):
            if self.unevaluated and self.learner.step > self.saved and self.ranks.is_main:
                yield self.unevaluated
            yield from self._save()
            self.ranks.all_gather(None)  # a barrier, or another rank's error might arrive first

    def _steps(self) -> Iterator[StepResult]:
        plan, learner = self.plan, self.learner
        if plan.config.online:
            train = partial(online_step, plan, learner, self.rollouts, {})
        else:
            train = partial(offline_step, plan, learner)
        due, self.unevaluated = self.unevaluated, None
        if due and plan.data.held_out:
            yield self._evaluated(due)
        for step in range(learner.step + 1, not_auto(plan.config.train.steps) + 1):
            began = perf_counter()
            metrics, samples = train(step)
            result = StepResult(step, metrics | {"time/step": perf_counter() - began}, samples, [])
            evaluates = plan.data.held_out and plan.config.evaluates_after(step)
            yield self._evaluated(result) if evaluates else result

    def _evaluated(self, result: StepResult) -> StepResult:
        learner, self.unevaluated = self.learner, result
        offline = learner.algorithm if isinstance(learner.algorithm, OfflineAlgorithm) else None
        metrics, scores, samples = evaluate(
            learner.runner, offline, self.rollouts, self.plan.data.held_out, learner.weights
        )
        self.unevaluated = None
        return StepResult(result.step, result.metrics | metrics, result.samples, samples, scores)

    def _report(self, result: StepResult) -> Iterator[Event]:
        """Send the step's result, and its adapter if it is the best so far."""
        if self.ranks.is_main:
            yield from map(Notice, notices.take())
            yield result
        if not self.criterion:
            return
        metrics = self.ranks.broadcast(lambda: result.metrics)
        try:
            best = self.criterion.new_best(result.step, metrics, self.best)
        except InputError:
            self.all_raised = True
            raise
        if best:
            self.best = best
            yield from _export(self.learner.engine, self.plan.base_name, best)

    def _save(self) -> Iterator[Event]:
        if self.learner.step > self.saved:
            state, self.saved = self.learner.state(), self.learner.step
            if self.plan.config.algorithm.learns_from == "scores":
                state.counters["reward_moments"] = self.plan.data.reward_moments
            if self.ranks.is_main:
                yield from state.events()


def _build_learner(plan: Plan, start: Snapshot | None, ranks: Ranks) -> Learner:
    state = State.of(start) if start else None
    spec = learner_spec(plan.config, plan.measures_kl, plan.data.reward_moments)
    return Learner(spec, ranks, state)


def _rows(plan: Plan, step: int, purpose: Purpose = Purpose.ORDER) -> list[Any]:
    config, rows = plan.config, plan.data.train
    which = step, config.rows_per_step(len(rows)), config.seed, purpose
    if weights := config.data.weights:
        return rows.take(mixed_rows_at(plan.data.set_sizes, weights, *which))
    return rows.take(rows_at(range(len(rows)), *which))


def _grouped(plan: Plan, prompts: list[Prompt]) -> list[Prompt]:
    return [prompt for prompt in prompts for _ in range(plan.config.group_size)]


def _export(
    engine: Engine, base_name: str, closing_event: BestSent | ResultSent
) -> Iterator[Event]:
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        with engine.gathered():
            if not engine.ranks.is_main:
                return
            save_result(engine.model, Path(folder), base_name)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with path.open("rb") as file:
                for _ in range(path.stat().st_size // PIECE_BYTES + 1):
                    yield FilePiece(str(path.relative_to(folder)), file.read(PIECE_BYTES))
    yield closing_event
