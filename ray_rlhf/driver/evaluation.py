"""Measuring a model on held-out data, during a run or after it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ray_rlhf.core.images import Images
from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, Prompt, TrainingExample
from ray_rlhf.core.standard_errors import clustered_stderr, scores_by_row
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.driver.logged_samples import evaluated_to_log, examples_to_log
from ray_rlhf.driver.metrics import eval_metrics, loss_metrics
from ray_rlhf.driver.rollouts import Draw, Rollouts, ScoredBatch
from ray_rlhf.rewards.outcomes import joined
from ray_rlhf.training.offline_loss import ExampleSums
from ray_rlhf.training.rank import ModelRank

_KL_SAMPLES_AT_START = 4  # the policy should equal its reference then, so a few are enough
_SAMPLES_CHECKED = 32
_IMAGE_BYTES_AT_ONCE = 2**28  # a set with more goes to the workers in parts


class Evaluation(NamedTuple):
    metrics: Metrics
    scores: EvalScores
    samples: list[LoggedSample]


def evaluate(
    rollouts: Rollouts, held_out: HeldOut, step: int, every_sample: bool = False
) -> Evaluation:
    """Evaluate each held-out set.

    The samples are those to log: a spread of the first set's, and then each set's worst rows.
    With `every_sample` they are all of each set's, in order.
    """
    metrics: Metrics = {}
    scores: EvalScores = {}
    samples: list[LoggedSample] = []
    names = None, *held_out.named
    for eval_set, (prefix, rows) in zip(names, held_out.by_prefix().items(), strict=True):
        parts = [_of_prompts(rollouts, rows.prompts, step, every_sample)] if rows.prompts else []
        if rows.examples and not rollouts.config.online:
            parts.append(_of_examples(rollouts, rows.examples, not rows.prompts, every_sample))
        has_spread = not every_sample and any(not sample.worst for sample in samples)
        for part in parts:
            metrics |= {prefix + name: value for name, value in part.metrics.items()}
            scores |= {prefix + name: values for name, values in part.scores.items()}
            kept = (sample for sample in part.samples if sample.worst or not has_spread)
            samples += (replace(sample, eval_set=eval_set) for sample in kept)
    return Evaluation(metrics, scores, samples)


def _of_prompts(
    rollouts: Rollouts, prompts: list[Prompt], step: int, every_sample: bool
) -> Evaluation:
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
    losses: list[float] = []
    if config.online:
        divergences, by_prompt, losses = _divergences(rollouts, batch)
        metrics, scores = metrics | divergences, scores | by_prompt
    elif config.rollout.engine == "vllm":  # an offline run has no steps that would check it
        checked = batch.samples[:_SAMPLES_CHECKED]
        rollouts.workers.call(ModelRank.check_sampler, checked, draw.temperature)
    return Evaluation(metrics, scores, evaluated_to_log(config, batch, losses, every_sample))


def _of_examples(
    rollouts: Rollouts, examples: list[TrainingExample], logs: bool, every_sample: bool
) -> Evaluation:
    """An offline algorithm's loss and metrics, and if it `logs`, the rows as samples."""
    rows: list[ExampleSums] = []
    for part in _parts(sum((x.images for x in example.sequences), ()) for example in examples):
        rows += rollouts.workers.call(ModelRank.held_out_sums, examples[part])
    means, scores = loss_metrics(rows)
    if not logs:
        return Evaluation(means, scores, [])
    return Evaluation(means, scores, examples_to_log(rollouts, examples, rows, every_sample))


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


def _divergences(rollouts: Rollouts, batch: ScoredBatch) -> tuple[Metrics, EvalScores, list[float]]:
    """The KL from the reference for a response, and the reverse KL from a teacher for a token.

    The list has the latter for each sample.
    """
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
        return {"kl": kl}, {}, []
    size, lengths = config.eval.samples_per_prompt, [sample.response.length for sample in samples]
    groups = [slice(start, start + size) for start in range(0, len(samples), size)]
    clusters = [(sum(gaps[group]), sum(lengths[group])) for group in groups]
    metrics = {
        "kl": kl,
        "teacher_kl": sum(gaps) / sum(lengths),
        "teacher_kl_stderr": clustered_stderr(clusters),
    }
    losses = [gap / max(length, 1) for gap, length in zip(gaps, lengths, strict=True)]
    return metrics, {"teacher_kl": scores_by_row(clusters)}, losses
