"""Measuring a model on held-out data, during a run or after it."""

import math

import torch

from ray_rlhf.config.base import chosen
from ray_rlhf.data.sets import HeldOut
from ray_rlhf.data.stream import Purpose
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.roles import Overlaid
from ray_rlhf.records import Example, Metrics, Weights
from ray_rlhf.training import summaries
from ray_rlhf.training.objectives import Objective
from ray_rlhf.training.reading import read
from ray_rlhf.training.workers import Workers


@torch.no_grad()
def evaluate(
    model: Overlaid, objective: Objective | None, workers: Workers, held_out: HeldOut, step: int
) -> tuple[Metrics, list[Example]]:
    """Every evaluation uses the same rows and random numbers, so only the model differs."""
    config, metrics, examples = model.config, {}, []
    if held_out.prompts:
        assert isinstance(model, Policy)
        samples = workers.sample(
            Weights(step, model.export_weights()),
            held_out.prompts,
            seed=(config.seed, Purpose.EVALUATE),
            temperature=chosen(config.eval.temperature),
        )
        scores = workers.score(samples, step, evaluating=True)
        metrics = summaries.eval_metrics(config, samples, scores)
        examples = summaries.examples(samples, scores, config.train.log_samples)
        if config.online:
            gap = read(model, samples)[0] - read(model, samples, reference=True)[0]
            metrics["eval/kl"] = gap.sum(1).mean().item()
    if objective and held_out.lessons:
        means = objective.means(held_out.lessons, model)
        metrics |= {f"eval/{name}": value for name, value in means.items()}
        if (right := means.get("accuracy")) is not None:
            metrics["eval/accuracy_stderr"] = math.sqrt(
                max(right * (1 - right), 0) / len(held_out.lessons)
            )
    return metrics, examples
