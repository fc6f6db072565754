"""Measuring a model on held-out data, during a run or after it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ray_rlhf.core.images import Images
from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, Prompt, TrainingExample
from ray_rlhf.core.standard_errors import clustered_stderr, scores_by_row
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.driver.metrics import eval_metrics, samples_to_log
from ray_rlhf.driver.rollouts import Draw, Rollouts, ScoredBatch
from ray_rlhf.rewards.outcomes import joined
from ray_rlhf.training.rank import ModelRank

_KL_SAMPLES_AT_START = 4  # the policy should equal its reference then, so a few are enough
_SAMPLES_CHECKED = 32
_IMAGE_BYTES_AT_ONCE = 2**28  # a set with more goes to the workers in parts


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
    batches = []
    for part in _parts(prompt.images for prompt in prompts):
        seed = (*draw.seed, part.start) if part.start else draw.seed
        batches.append(rollouts.submit(replace(draw, prompts=prompts[part], seed=seed)).result())
    batch = batches[0]
    if batches[1:]:
        samples = [sample for each in batches for sample in each.samples]
        whole = joined(config, [each.scores for each in batches])
        batch = replace(batch, samples=samples, scores=whole)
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
    parts = _parts(sum((x.images for x in example.sequences), ()) for example in examples)
    if parts[1:]:
        means, scores = _loss_in_parts(rollouts, examples, parts)
    else:
        means, scores = rollouts.workers.call(ModelRank.held_out_loss, examples)
    if (accuracy := means.get("accuracy")) is not None:
        means["accuracy_stderr"] = math.sqrt(max(accuracy * (1 - accuracy), 0) / len(examples))
    return Evaluation(means, scores, [])


def _loss_in_parts(
    rollouts: Rollouts, examples: list[TrainingExample], parts: list[slice]
) -> tuple[Metrics, EvalScores]:
    """What `held_out_loss` would give for all the examples at once."""
    counts = [1] * len(examples)
    if rollouts.workers.call(_is_per_token):
        counts = [sum(len(x.scored) for x in example.sequences) for example in examples]
    totals: dict[str, list[float]] = {}
    for part in parts:
        _, scores = rollouts.workers.call(ModelRank.held_out_loss, examples[part])
        size = fmean(counts[part])  # which each example's sum was divided by
        for name, values in scores.items():
            own = totals.setdefault(name, [0.0] * len(examples))
            own[part] = [math.nan if value is None else value * size for value in values]
    clusters = {name: list(zip(own, counts, strict=True)) for name, own in totals.items()}
    means = {name: sum(own) / sum(counts) for name, own in totals.items()}
    means["loss_stderr"] = clustered_stderr(clusters["loss"])
    return means, {name: scores_by_row(cluster) for name, cluster in clusters.items()}


def _is_per_token(rank: ModelRank) -> bool:
    return bool(rank.offline and rank.offline.per_token)


def _parts(rows: Iterable[Images]) -> list[slice]:
    """Runs of rows whose different images may be in memory together. Text is always one run."""
    starts, held, size = [0], set[str](), 0
    for number, images in enumerate(rows):
        sizes = {image.key: image.file_size for image in images}
        more = sum(sizes[key] for key in sizes.keys() - held)
        if held and more and size + more > _IMAGE_BYTES_AT_ONCE:
            starts.append(number)
            held, size, more = set(), 0, sum(sizes.values())
        held.update(sizes)
        size += more
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _divergences(rollouts: Rollouts, batch: ScoredBatch) -> tuple[Metrics, EvalScores]:
    """The KL from the reference for a response, and the reverse KL from a teacher for a token."""
    config = rollouts.config
    every = batch.version or config.distills
    samples = batch.samples if every else batch.samples[:_KL_SAMPLES_AT_START]
    teacher = batch.scores.teacher if config.distills else None
    kl, gaps = 0.0, list[float]()
    for part in _parts(sample.prompt.images for sample in samples):
        mean, own = rollouts.workers.call(
            ModelRank.divergences, samples[part], teacher and teacher[part]
        )
        kl, gaps = kl + mean * (len(samples[part]) / len(samples)), gaps + own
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
