"""The training loop. An online step samples, scores and learns; an offline step only learns."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from ray_rlhf.config.base import chosen
from ray_rlhf.data.stream import Purpose, rows_at
from ray_rlhf.models.results import save_result
from ray_rlhf.records import Example, Metrics, StepResult
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.training import summaries
from ray_rlhf.training.evaluation import evaluate
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.offline import OfflineLearner
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.workers import Workers

Work = Callable[[int], tuple[Metrics, list[Example]]]  # what is done at a step


def online_step(
    plan: Plan, learner: Learner, workers: Workers, step: int
) -> tuple[Metrics, list[Example]]:
    config, began = plan.config, perf_counter()
    prompts = rows_at(plan.data.train, step, config.prompts_per_step, config.seed)
    samples = workers.sample(
        learner.weights(),
        [prompt for prompt in prompts for _ in range(config.group_size)],
        seed=(config.seed, Purpose.SAMPLE, step),
        temperature=config.rollout.temperature,
    )
    sampled = perf_counter()
    scores = workers.score(samples, step)
    scored = perf_counter()
    metrics = learner.learn(samples, scores.total)
    learnt = perf_counter()

    metrics |= summaries.step_metrics(samples, scores) | {
        "time/step": learnt - began,
        "time/rollout": sampled - began,
        "time/reward": scored - sampled,
        "time/learn": learnt - scored,
    }
    return metrics, summaries.examples(samples, scores, config.train.log_samples)


def offline_step(plan: Plan, learner: OfflineLearner, step: int) -> tuple[Metrics, list[Example]]:
    config, rows, began = plan.config, plan.data.train, perf_counter()
    metrics = learner.learn(rows_at(rows, step, config.rows_per_step(len(rows)), config.seed))
    return metrics | {"time/step": perf_counter() - began}, []


def steps(plan: Plan, train: Work, measure: Work) -> Iterator[StepResult]:
    last, every = chosen(plan.config.train.steps), plan.config.eval.every
    if plan.data.held_out:
        metrics, shown = measure(0)
        yield StepResult(0, metrics, [], shown)
    for step in range(1, last + 1):
        (metrics, examples), shown = train(step), []
        if plan.data.held_out and (step == last or (every and step % every == 0)):
            measured, shown = measure(step)
            metrics |= measured
        yield StepResult(step, metrics, examples, shown)


def run(plan: Plan, workers: Workers, folder: RunFolder) -> Iterator[StepResult]:
    """The loop, with each step written to the run's folder, and the result at its end."""
    config = plan.config
    learner: Learner | OfflineLearner
    if config.online:
        learner = Learner(config)
        train = partial(online_step, plan, learner, workers)
        measure = partial(evaluate, learner.policy, None, workers, plan.data.held_out)
    else:
        learner = OfflineLearner(config, plan.data.reward_moments)
        train = partial(offline_step, plan, learner)
        measure = partial(evaluate, learner.model, learner.objective, workers, plan.data.held_out)
    try:
        workers.load()
        for result in steps(plan, train, measure):
            folder.record(result)
            yield result
        with folder.saving(config.result_name) as target:
            save_result(learner.engine.model, target)
    finally:
        learner.engine.close()
