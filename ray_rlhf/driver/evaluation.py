"""Measuring a model on held-out data, during a run or after it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ray_rlhf.config.settings import Config
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, Prompt, TrainingExample
from ray_rlhf.core.redaction import scrub
from ray_rlhf.core.standard_errors import clustered_stderr, scores_by_row
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.driver.metrics import eval_metrics, logged, spread, thumbnails, worst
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
            parts.append(part := _of_examples(rollouts, rows.examples))
            if not rows.prompts:
                part.samples.extend(_as_text(rollouts, rows.examples, part.scores, every_sample))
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
    return Evaluation(metrics, scores, _to_log(config, batch, losses, every_sample))


def _to_log(
    config: Config, batch: ScoredBatch, losses: list[float], every_sample: bool
) -> list[LoggedSample]:
    """The worst have the lowest rewards. In distillation with no reward, `losses` decide."""
    size, totals = config.eval.samples_per_prompt, batch.scores.total

    def line(at: int, place: int | None = None) -> LoggedSample:
        sample = logged(config, batch.samples[at], batch.scores, at, whole=every_sample)
        return replace(sample, row=at // size, loss=losses[at] if losses else None, worst=place)

    if every_sample:
        return [line(at) for at in range(len(batch.samples))]
    by_loss = losses and all(total is None for total in totals)
    badness = losses if by_loss else [None if total is None else -total for total in totals]
    places = enumerate(worst(badness, size, config.train.log_samples), 1)
    return [*map(line, spread(config, len(batch.samples))), *(line(at, n) for n, at in places)]


def _as_text(
    rollouts: Rollouts, examples: list[TrainingExample], scores: EvalScores, every_sample: bool
) -> list[LoggedSample]:
    """The rows with the highest losses, or all. Nothing is sampled, so responses are the data's."""
    counts = _loss_terms(rollouts, examples)
    size = fmean(counts)  # which each example's sum was divided by
    losses = [
        value * size / count if count and value is not None else None
        for value, count in zip(scores["loss"], counts, strict=True)
    ]
    most = rollouts.config.train.log_samples
    rows = range(len(examples)) if every_sample else worst(losses, 1, most)
    sequences = [examples[row].sequences for row in rows]
    starts = [min(x.spans[0][0] if x.spans else 0 for x in own) for own in sequences]
    pieces = [
        [own[0].ids[:start], *(x.ids[start:] for x in own)]
        for own, start in zip(sequences, starts, strict=True)
    ]
    texts, samples = scrub(rollouts.workers.call(_decoded, pieces)), []
    for at, row in enumerate(rows):
        (prompt, response, *rejected), ids = texts[at], pieces[at]
        samples.append(
            LoggedSample(
                *(prompt, response, ids[0], ids[1], math.nan, examples[row].reward),
                images=thumbnails(sequences[at][0].images),
                columns={"rejected": rejected[0]} if rejected else None,
                row=row,
                loss=losses[row],
                worst=None if every_sample else at + 1,
            )
        )
    return samples


def _decoded(rank: ModelRank, rows: list[list[list[int]]]) -> list[list[str]]:
    tokenizer = rank.runner.model.base.tokenizer
    return [[tokenizer.decode(ids, skip_special_tokens=True) for ids in row] for row in rows]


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
    counts = _loss_terms(rollouts, examples)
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


def _loss_terms(rollouts: Rollouts, examples: list[TrainingExample]) -> list[int]:
    """How many of the loss's values belong to each example."""
    if rollouts.workers.call(_is_per_token):
        return [sum(len(x.scored) for x in example.sequences) for example in examples]
    return [1] * len(examples)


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
