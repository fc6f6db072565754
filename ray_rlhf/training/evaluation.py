"""Measuring a model on held-out data, during a run or after it."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.settings import Config
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.records import (
    EvalScores,
    LoggedSample,
    Metrics,
    Prompt,
    Sample,
    TrainingExample,
    Weights,
)
from ray_rlhf.training.metrics import (
    clustered_stderr,
    eval_metrics,
    samples_to_log,
    scores_by_row,
)
from ray_rlhf.training.model_runner import ModelRunner
from ray_rlhf.training.offline_loss import held_out_loss
from ray_rlhf.training.rollouts import Rollouts, ScoredBatch
from ray_rlhf.training.sampler_check import check_vllm_gap, logprob_gap

_KL_SAMPLES_AT_START = 4  # the policy should equal its reference then, so a few are enough
_SAMPLES_CHECKED = 32


class Evaluation(NamedTuple):
    metrics: Metrics
    scores: EvalScores
    samples: list[LoggedSample]


@torch.no_grad()
def evaluate(
    runner: ModelRunner,
    offline: OfflineAlgorithm | None,
    rollouts: Rollouts,
    held_out: HeldOut,
    export_weights: Callable[[], Weights],
) -> Evaluation:
    """Evaluate each held-out set. The samples to log are the first set's."""
    metrics: Metrics = {}
    scores: EvalScores = {}
    logged: list[LoggedSample] = []
    export_once = cache(export_weights)
    for prefix, rows in held_out.by_prefix().items():
        parts = [_of_prompts(runner, rollouts, rows.prompts, export_once())] if rows.prompts else []
        if offline and rows.examples:
            parts.append(_of_examples(runner, offline, rows.examples))
        for part in parts:
            metrics |= {prefix + name: value for name, value in part.metrics.items()}
            scores |= {prefix + name: values for name, values in part.scores.items()}
            logged = logged or part.samples
    return Evaluation(metrics, scores, logged)


def _of_prompts(
    runner: ModelRunner, rollouts: Rollouts, prompts: list[Prompt], weights: Weights
) -> Evaluation:
    """Rewards, and online the KL."""
    config = rollouts.config
    repeated = [prompt for prompt in prompts for _ in range(config.eval.samples_per_prompt)]
    batch = rollouts.result(rollouts.submit(weights, repeated, weights.version, evaluating=True))
    metrics, scores = eval_metrics(config, batch.samples, batch.scores)
    if config.online:
        divergences, by_prompt = _divergences(config, runner, batch)
        metrics, scores = metrics | divergences, scores | by_prompt
    elif config.rollout.engine == "vllm":
        _check_sampler(config, runner, batch.samples[:_SAMPLES_CHECKED])
    return Evaluation(metrics, scores, samples_to_log(config, batch.samples, batch.scores))


def _of_examples(
    runner: ModelRunner, offline: OfflineAlgorithm, examples: list[TrainingExample]
) -> Evaluation:
    """An offline algorithm's loss and metrics."""
    means, scores = held_out_loss(offline, runner, examples)
    if (accuracy := means.get("accuracy")) is not None:
        means["accuracy_stderr"] = math.sqrt(max(accuracy * (1 - accuracy), 0) / len(examples))
    return Evaluation(means, scores, [])


def _check_sampler(config: Config, runner: ModelRunner, samples: list[Sample]) -> None:
    """An offline run has no steps that would compare vLLM's log-probs with the policy's."""
    policy, usual = runner.model, (runner.model.temperature, runner.model.top)
    if config.eval.temperature:
        policy.temperature = config.eval.temperature
    else:  # greedy log-probs are the whole distribution's
        policy.temperature, policy.top = 1.0, None
    try:
        check_vllm_gap(runner, samples, logprob_gap(runner, samples))
    finally:
        policy.temperature, policy.top = usual


def _divergences(
    config: Config, runner: ModelRunner, batch: ScoredBatch
) -> tuple[Metrics, EvalScores]:
    """The KL from the reference for a response, and the reverse KL from a teacher for a token."""
    every = batch.version or config.distills
    samples = batch.samples if every else batch.samples[:_KL_SAMPLES_AT_START]
    logprobs = runner.compute_logprobs(samples).logprobs
    reference = runner.compute_logprobs(samples, reference=True).logprobs
    metrics = {"kl": (logprobs - reference).sum(1).mean().item()}
    if not config.distills:
        return metrics, {}
    gaps = (logprobs - runner.teacher_logprobs(samples, batch.scores.teacher)).sum(1)
    sums, lengths = (
        one.view(-1, config.eval.samples_per_prompt).sum(1).tolist()
        for one in (gaps, torch.tensor([sample.response.length for sample in samples]))
    )
    clusters = list(zip(sums, lengths, strict=True))
    metrics["teacher_kl"] = sum(sums) / sum(lengths)
    metrics["teacher_kl_stderr"] = clustered_stderr(clusters)
    return metrics, {"teacher_kl": scores_by_row(clusters)}
