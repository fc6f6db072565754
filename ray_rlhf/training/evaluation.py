"""Measuring a model on held-out data, during a run or after it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.settings import Config
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.records import EvalScores, LoggedSample, Metrics, Sample, Weights
from ray_rlhf.training.metrics import (
    clustered_stderr,
    eval_metrics,
    eval_scores,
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
    """Rewards and KL on the held-out prompts, and an offline algorithm's loss on the examples."""
    config, metrics, scores, logged = rollouts.config, {}, {}, []
    if held_out.prompts:
        weights = export_weights()
        pending = rollouts.submit(weights, held_out.prompts, weights.version, evaluating=True)
        batch = rollouts.result(pending)
        metrics = eval_metrics(config, batch.samples, batch.scores)
        scores = eval_scores(config, batch.scores)
        logged = samples_to_log(config, batch.samples, batch.scores)
        if config.online:
            divergences, by_prompt = _divergences(runner, batch, config.distills)
            metrics, scores = metrics | divergences, scores | by_prompt
        elif config.rollout.engine == "vllm":
            _check_sampler(config, runner, batch.samples[:_SAMPLES_CHECKED])
    if offline and held_out.examples:
        means, by_row = held_out_loss(offline, runner, held_out.examples)
        scores |= {f"eval/{name}": values for name, values in by_row.items()}
        metrics |= {f"eval/{name}": value for name, value in means.items()}
        if (accuracy := means.get("accuracy")) is not None:
            variance = max(accuracy * (1 - accuracy), 0)
            metrics["eval/accuracy_stderr"] = math.sqrt(variance / len(held_out.examples))
    return Evaluation(metrics, scores, logged)


def _check_sampler(config: Config, runner: ModelRunner, samples: list[Sample]) -> None:
    """An offline run has no steps that would compare vLLM's log-probs with the policy's."""
    policy, usual = runner.model, runner.model.temperature
    policy.temperature = config.eval.temperature or 1.0
    try:
        check_vllm_gap(runner, samples, logprob_gap(runner, samples))
    finally:
        policy.temperature = usual


def _divergences(
    runner: ModelRunner, batch: ScoredBatch, distills: bool
) -> tuple[Metrics, EvalScores]:
    """The KL from the reference for a response, and the reverse KL from a teacher for a token."""
    samples = batch.samples if batch.version or distills else batch.samples[:_KL_SAMPLES_AT_START]
    logprobs, _ = runner.compute_logprobs(samples)
    reference, _ = runner.compute_logprobs(samples, reference=True)
    metrics = {"eval/kl": (logprobs - reference).sum(1).mean().item()}
    if not distills:
        return metrics, {}
    sums = (logprobs - runner.teacher_logprobs(samples, batch.scores.teacher)).sum(1).tolist()
    lengths = [sample.response.length for sample in samples]
    clusters = list(zip(sums, lengths, strict=True))
    metrics["eval/teacher_kl"] = sum(sums) / sum(lengths)
    metrics["eval/teacher_kl_stderr"] = clustered_stderr(clusters)
    return metrics, {"eval/teacher_kl": scores_by_row(clusters)}
