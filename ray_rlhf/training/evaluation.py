"""Measuring a model on held-out data, during a run or after it."""

import math
from collections.abc import Callable

import torch

from ray_rlhf.data.sets import HeldOut
from ray_rlhf.records import Example, Metrics, Weights
from ray_rlhf.training import summaries
from ray_rlhf.training.objectives.base import Objective
from ray_rlhf.training.reading import Reader
from ray_rlhf.training.rollouts import Rollouts

_CHECKED_AT_START = 4  # samples, of a policy that should equal its reference


@torch.no_grad()
def evaluate(
    reader: Reader,
    objective: Objective | None,
    rollouts: Rollouts,
    held_out: HeldOut,
    weights: Callable[[], Weights],
) -> tuple[Metrics, list[Example]]:
    config, metrics, examples = rollouts.config, {}, []
    if held_out.prompts:
        now = weights()
        found = rollouts.collect(rollouts.order(now, held_out.prompts, now.version, True))
        samples, scores = found.samples, found.scores
        metrics = summaries.eval_metrics(config, samples, scores)
        examples = summaries.examples(samples, scores, config.train.log_samples)
        if config.online:
            some = samples if now.version else samples[:_CHECKED_AT_START]
            gap = reader.read(some)[0] - reader.read(some, reference=True)[0]
            metrics["eval/kl"] = gap.sum(1).mean().item()
    if objective and held_out.lessons:
        means = objective.means(held_out.lessons)
        metrics |= {f"eval/{name}": value for name, value in means.items()}
        if (right := means.get("accuracy")) is not None:
            metrics["eval/accuracy_stderr"] = math.sqrt(
                max(right * (1 - right), 0) / len(held_out.lessons)
            )
    return metrics, examples
