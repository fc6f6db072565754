"""Measuring a model on held-out data, during a run or after it."""

import math
from typing import NamedTuple

from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, Prompt, TrainingExample
from ray_rlhf.core.standard_errors import clustered_stderr, scores_by_row
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.driver.metrics import eval_metrics, samples_to_log
from ray_rlhf.driver.rollouts import Draw, Rollouts, ScoredBatch
from ray_rlhf.training.rank import ModelRank

_KL_SAMPLES_AT_START = 4  # the policy should equal its reference then, so a few are enough
_SAMPLES_CHECKED = 32


class Evaluation(NamedTuple):
    metrics: Metrics
    scores: EvalScores
    samples: list[LoggedSample]


def evaluate(rollouts: Rollouts, held_out: HeldOut, step: int) -> Evaluation:
    """Evaluate each held-out set. The samples to log are the first set's."""
    metrics: Metrics = {}
    scores: EvalScores = {}
    logged: list[LoggedSample] = []
    for prefix, rows in held_out.by_prefix().items():
        parts = [_of_prompts(rollouts, rows.prompts, step)] if rows.prompts else []
        if rows.examples and not rollouts.config.online:
            parts.append(_of_examples(rollouts, rows.examples))
        for part in parts:
            metrics |= {prefix + name: value for name, value in part.metrics.items()}
            scores |= {prefix + name: values for name, values in part.scores.items()}
            logged = logged or part.samples
    return Evaluation(metrics, scores, logged)


def _of_prompts(rollouts: Rollouts, prompts: list[Prompt], step: int) -> Evaluation:
    """Rewards, and online the KL."""
    config = rollouts.config
    draw = Draw.for_evaluation(config, prompts, step)
    batch = rollouts.submit(draw).result()
    metrics, scores = eval_metrics(config, batch.samples, batch.scores)
    if config.online:
        divergences, by_prompt = _divergences(rollouts, batch)
        metrics, scores = metrics | divergences, scores | by_prompt
    elif config.rollout.engine == "vllm":  # an offline run has no steps that would check it
        checked = batch.samples[:_SAMPLES_CHECKED]
        rollouts.workers.call(ModelRank.check_sampler, checked, draw.temperature)
    return Evaluation(metrics, scores, samples_to_log(config, batch.samples, batch.scores))


def _of_examples(rollouts: Rollouts, examples: list[TrainingExample]) -> Evaluation:
    """An offline algorithm's loss and metrics."""
    means, scores = rollouts.workers.call(ModelRank.held_out_loss, examples)
    if (accuracy := means.get("accuracy")) is not None:
        means["accuracy_stderr"] = math.sqrt(max(accuracy * (1 - accuracy), 0) / len(examples))
    return Evaluation(means, scores, [])


def _divergences(rollouts: Rollouts, batch: ScoredBatch) -> tuple[Metrics, EvalScores]:
    """The KL from the reference for a response, and the reverse KL from a teacher for a token."""
    config = rollouts.config
    every = batch.version or config.distills
    samples = batch.samples if every else batch.samples[:_KL_SAMPLES_AT_START]
    teacher = batch.scores.teacher if config.distills else None
    kl, gaps = rollouts.workers.call(ModelRank.divergences, samples, teacher)
    if not config.distills:
        return {"kl": kl}, {}
    size, lengths = config.eval.samples_per_prompt, [sample.response.length for sample in samples]
    groups = [slice(start, start + size) for start in range(0, len(samples), size)]
    clusters = [(sum(gaps[group]), sum(lengths[group])) for group in groups]
    metrics = {
        "kl": kl,
        "teacher_kl": sum(gaps) / sum(lengths),
        "teacher_kl_stderr": clustered_stderr(clusters),
    }
    return metrics, {"teacher_kl": scores_by_row(clusters)}
