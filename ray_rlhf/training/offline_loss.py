"""An offline algorithm's mean loss over a batch, for training and for evaluation."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from numpy.random import SeedSequence
from torch import Tensor

from ray_rlhf.algorithms.custom import checked_loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm, scored_lengths
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.records import Metrics, TrainingExample
from ray_rlhf.training.metrics import clustered_stderr
from ray_rlhf.training.model_runner import ModelRunner


class Training(NamedTuple):
    step: int
    backward: Callable[[Tensor], None]


def mean_loss(
    algorithm: OfflineAlgorithm,
    runner: ModelRunner,
    examples: list[TrainingExample],
    training: Training | None = None,
) -> Metrics:
    """The loss and its metrics over all the examples, whatever the micro-batches and ranks.

    With `training`, dropout is on and the gradient is accumulated. Without it, the metrics also
    have the loss's standard error.
    """
    size = sum(scored_lengths(examples)) if algorithm.per_token else len(examples)
    padded = [len(one.sequences) * max(len(s.ids) for s in one.sequences) for one in examples]
    sums: defaultdict[str, float] = defaultdict(float)
    by_example: list[tuple[float, int]] = []  # summed loss, and the number of terms
    with algorithm.batch(examples, runner):
        for rows, weight in runner.micro_batches(range(len(examples)), padded):
            own = [examples[row] for row in rows]
            with _dropout(runner.model, own, training.step) if training else nullcontext():
                returned = algorithm.loss(own)
            sizes = scored_lengths(own) if algorithm.per_token else [1] * len(own)
            unit = "tokens" if algorithm.per_token else "examples"
            loss = checked_loss(returned, sum(sizes), unit, "see the class's `per_token`")
            if training:
                training.backward(loss.total.sum() * weight / size)
            for name, values in ({"loss": loss.total} | loss.metrics).items():
                sums[name] += values.sum().item() * weight
            if weight and not training:
                by_example += [(float(one.sum()), len(one)) for one in loss.total.split(sizes)]
    means = {name: value / size for name, value in runner.ranks.sum_metrics(sums).items()}
    if not training:
        everyone = [one for theirs in runner.ranks.all_gather(by_example) for one in theirs]
        means["loss_stderr"] = clustered_stderr(everyone)
    return means


def _dropout(
    model: Any, examples: list[TrainingExample], step: int
) -> AbstractContextManager[None]:
    """Each sequence has its own seed, so its dropout mask does not depend on its micro-batch."""
    shared = model.config.seed, Purpose.DROPOUT, step
    rows: list[tuple[int, int]] = []
    for example in examples:
        seeds = SeedSequence((*shared, example.number)).generate_state(len(example.sequences))
        rows += zip(seeds.tolist(), (len(one.ids) for one in example.sequences), strict=True)
    return model.lora_dropout(rows)
