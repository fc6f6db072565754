"""The online loop: sample, score, learn."""

from collections.abc import Iterator
from time import perf_counter

from ray_rlhf.config.base import chosen
from ray_rlhf.data.stream import Purpose, prompts_at
from ray_rlhf.models.tokenizer import load_tokenizer
from ray_rlhf.records import Example, Metrics, StepResult
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.training import summaries
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.workers import Workers


def online_steps(plan: Plan, learner: Learner, workers: Workers) -> Iterator[StepResult]:
    config, steps = plan.config, chosen(plan.config.train.steps)
    if plan.prompts.eval:
        metrics, shown = evaluate(plan, learner, workers)
        yield StepResult(0, metrics, [], shown)

    for step in range(1, steps + 1):
        began = perf_counter()
        prompts = prompts_at(plan.prompts.train, step, config.prompts_per_step, config.seed)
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
        examples, shown = summaries.examples(samples, scores, config.train.log_samples), []
        due = step == steps or (config.eval.every and step % config.eval.every == 0)
        if plan.prompts.eval and due:
            held_out, shown = evaluate(plan, learner, workers)
            metrics |= held_out
        yield StepResult(step, metrics, examples, shown)


def evaluate(plan: Plan, learner: Learner, workers: Workers) -> tuple[Metrics, list[Example]]:
    """Every evaluation uses the same prompts and random numbers, so only the policy differs."""
    config = plan.config
    samples = workers.sample(
        learner.weights(),
        plan.prompts.eval,
        seed=(config.seed, Purpose.EVALUATE),
        temperature=chosen(config.eval.temperature),
    )
    scores = workers.score(samples, learner.step, evaluating=True)
    metrics = summaries.eval_metrics(config, samples, scores, learner.kl(samples))
    return metrics, summaries.examples(samples, scores, config.train.log_samples)


def run(plan: Plan, workers: Workers, folder: RunFolder) -> Iterator[StepResult]:
    """The loop, with each step written to the run's folder, and the result at its end."""
    config, learner = plan.config, Learner(plan.config)
    try:
        workers.load()
        for result in online_steps(plan, learner, workers):
            folder.record(result)
            yield result
        with folder.saving("adapter" if config.lora else "model") as target:
            learner.policy.save(target)
            load_tokenizer(config.model).save_pretrained(target)
    finally:
        learner.engine.close()
