"""An offline algorithm's mean loss over a batch, for training and for evaluation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from numpy.random import SeedSequence
from torch import Tensor

from ray_rlhf.algorithms.custom import checked_loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm, scored_lengths
from ray_rlhf.core.records import Metrics, TrainingExample
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.models.policy import Policy
from ray_rlhf.training.cached_trunks import with_trunks
from ray_rlhf.training.model_runner import ModelRunner


class Training(NamedTuple):
    step: int
    backward: Callable[[Tensor], None]


class ExampleSums(NamedTuple):
    sums: Metrics  # of the loss, and of each of its metrics
    terms: int  # the values in each sum: the example's scored tokens, or 1


def mean_loss(
    algorithm: OfflineAlgorithm,
    runner: ModelRunner,
    examples: list[TrainingExample],
    training: Training,
) -> Metrics:
    """The loss and its metrics over all the examples, whatever the micro-batches and ranks.

    Dropout is on, and the gradient is accumulated.
    """
    size = sum(_terms(algorithm, examples))
    sums: defaultdict[str, float] = defaultdict(float)
    for _, weight, named in _losses(algorithm, runner, examples, training.step):
        training.backward(named["loss"].sum() * weight / size)
        for name, values in named.items():
            sums[name] += values.sum().item() * weight
    return {name: value / size for name, value in runner.ranks.sum_metrics(sums).items()}


def held_out_sums(
    algorithm: OfflineAlgorithm, runner: ModelRunner, examples: list[TrainingExample]
) -> list[ExampleSums]:
    """Each example's part of the same loss and metrics, with no dropout."""
    terms, own = _terms(algorithm, examples), defaultdict[int, Metrics](dict)
    for rows, weight, named in _losses(algorithm, runner, examples):
        for name, values in named.items() if weight else ():
            for row, part in zip(rows, values.split([terms[row] for row in rows]), strict=True):
                own[row][name] = float(part.sum())
    sums = {row: named for theirs in runner.ranks.all_gather(own) for row, named in theirs.items()}
    return [ExampleSums(sums[row], count) for row, count in enumerate(terms)]


def _terms(algorithm: OfflineAlgorithm, examples: list[TrainingExample]) -> list[int]:
    """How many of the loss's values belong to each example."""
    return [sum(scored_lengths([example])) if algorithm.per_token else 1 for example in examples]


def _losses(
    algorithm: OfflineAlgorithm,
    runner: ModelRunner,
    examples: list[TrainingExample],
    training_step: int | None = None,
) -> Iterator[tuple[list[int], int, dict[str, Tensor]]]:
    """This rank's micro-batches: their rows, their weight, and the loss with its metrics."""
    padded = [
        len(example.sequences) * max(len(s.ids) for s in example.sequences) for example in examples
    ]
    unit = "tokens" if algorithm.per_token else "examples"
    with algorithm.batch(examples, runner):
        for rows, weight in runner.micro_batches(range(len(examples)), padded):
            own = [examples[row] for row in rows]
            if isinstance(runner.model, Policy):
                own = with_trunks(runner.model, own, training_step)
            with _dropout(runner.model, own, training_step) if training_step else nullcontext():
                returned = algorithm.loss(own)
            count = sum(_terms(algorithm, own))
            loss = checked_loss(returned, count, unit, "see the class's `per_token`")
            yield rows, weight, {"loss": loss.total} | loss.metrics


def _dropout(
    model: Any, examples: list[TrainingExample], step: int
) -> AbstractContextManager[None]:
    """Each sequence has its own seed, so its dropout mask does not depend on its micro-batch."""
    shared = model.spec.seed, Purpose.DROPOUT, step
    rows: list[tuple[int, int]] = []
    for example in examples:
        seeds = SeedSequence((*shared, example.number)).generate_state(len(example.sequences))
        rows += zip(
            seeds.tolist(), (len(sequence.ids) for sequence in example.sequences), strict=True
        )
    return model.lora_dropout(rows)
