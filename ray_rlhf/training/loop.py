"""The training loop. An online step samples, scores and learns; an offline step only learns.

Every rank runs it. It stores nothing: the first rank yields all that there is to keep.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from ray_rlhf import notices
from ray_rlhf.config.base import chosen
from ray_rlhf.data.stream import rows_at
from ray_rlhf.errors import OutOfMemory
from ray_rlhf.models.results import save_result
from ray_rlhf.records import Example, Metrics, News, Notice, Order, Result, Snapshot, StepResult
from ray_rlhf.training import summaries
from ray_rlhf.training.colocated import Colocated
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.evaluation import evaluate
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.offline import OfflineLearner
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.ranks import ALONE, Ranks
from ray_rlhf.training.rollouts import Pending, Rollouts
from ray_rlhf.training.state import State
from ray_rlhf.training.workers import Workers

Outcome = tuple[Metrics, list[Example]]


def online_step(
    plan: Plan, learner: Learner, rollouts: Rollouts, orders: dict[int, Pending], step: int
) -> Outcome:
    """The weights that sample a step follow from its number, and never from timing."""
    config, lag = plan.config, plan.config.rollout.max_staleness
    for due in range(step, min(step + lag, chosen(config.train.steps)) + 1):
        if due not in orders:
            prompts = [prompt for prompt in _rows(plan, due) for _ in range(config.group_size)]
            orders[due] = rollouts.order(learner.weights(max(due - 1 - lag, 0)), prompts, due)
    batch = rollouts.collect(orders.pop(step))
    began = perf_counter()
    metrics = learner.learn(batch.samples, batch.scores.total, batch.version)
    seconds, tokens = perf_counter() - began, sum(len(one.tokens.ids) for one in batch.samples)
    metrics |= batch.speed | {"time/learn": seconds, "learn/tokens_per_second": tokens / seconds}
    metrics |= summaries.step_metrics(batch.samples, batch.scores, config.group_size)
    return metrics, summaries.examples(batch.samples, batch.scores, config.train.log_samples)


def offline_step(plan: Plan, learner: OfflineLearner, step: int) -> Outcome:
    rows, began = _rows(plan, step), perf_counter()
    metrics = learner.learn(rows)
    return metrics | {"learn/tokens_per_second": metrics["tokens"] / (perf_counter() - began)}, []


def steps(
    plan: Plan, done: int, train: Callable[[int], Outcome], measure: Callable[[], Outcome]
) -> Iterator[StepResult]:
    if plan.data.held_out and not done:
        metrics, shown = measure()
        yield StepResult(0, metrics, [], shown)
    for step in range(done + 1, chosen(plan.config.train.steps) + 1):
        began = perf_counter()
        (metrics, examples), shown = train(step), []
        metrics["time/step"] = perf_counter() - began
        if plan.data.held_out and plan.config.evaluates_after(step):
            measured, shown = measure()
            metrics |= measured
        yield StepResult(step, metrics, examples, shown)


def run(
    plan: Plan,
    workers: Workers,
    start: Snapshot | None = None,
    ask: Callable[[], Order] = lambda: "go",
    ranks: Ranks = ALONE,
) -> Iterator[News]:
    """Each step's result, the checkpoints and, unless it is paused first, the trained model."""
    try:
        yield from _run(plan, workers, start, ask, ranks)
    except torch.OutOfMemoryError:  # ZeRO's state is unknown after half a backward pass
        raise OutOfMemory("the learner ran out of GPU memory") from None


def _run(
    plan: Plan, workers: Workers, start: Snapshot | None, ask: Callable[[], Order], ranks: Ranks
) -> Iterator[News]:
    config, last = plan.config, chosen(plan.config.train.steps)
    learner: Learner | OfflineLearner
    if config.online:
        learner = Learner(config, ranks, State.of(start) if start else None, plan.measures_kl)
    else:
        moments = plan.data.reward_moments
        learner = OfflineLearner(config, moments, ranks, State.of(start) if start else None)
    own = Colocated(learner) if "rollout" in config.roles and not config.rollout.workers else None

    with closing(learner.engine), closing(Rollouts(config, workers, ranks, own)) as rollouts:
        if isinstance(learner, Learner):
            objective, train = None, partial(online_step, plan, learner, rollouts, {})
        else:
            objective, train = learner.objective, partial(offline_step, plan, learner)
        held_out, every = plan.data.held_out, config.train.checkpoint_every
        measure = partial(evaluate, learner.reader, objective, rollouts, held_out, learner.weights)
        ranks.from_first(workers.load)

        done = ranks.from_first(ask) == "finish"
        for result in () if done else steps(plan, learner.step, train, measure):
            if ranks.first:
                yield from map(Notice, notices.take())
                yield result
            step, order = result.step, ranks.from_first(ask)
            if step and (order != "go" or step == last or (every and step % every == 0)):
                state = learner.state()
                if ranks.first:
                    yield state.snapshot()
                del state
            if order == "finish":
                break
            if order == "pause" and step < last:
                return
        with learner.engine.gathered(frozen_too=True):
            trained = _result(learner.engine, plan.base_name) if ranks.first else None
        if trained:
            yield trained


def _rows(plan: Plan, step: int) -> list[Any]:
    config, rows = plan.config, plan.data.train
    return rows.take(rows_at(range(len(rows)), step, config.rows_per_step(len(rows)), config.seed))


def _result(engine: Engine, base_name: str) -> Result:
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        save_result(engine.model, Path(folder), base_name)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return Result({str(file.relative_to(folder)): file.read_bytes() for file in files})
