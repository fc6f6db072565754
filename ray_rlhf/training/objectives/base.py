"""What an offline method must provide: the passes of the model that its loss needs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from numpy.random import SeedSequence
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.data.stream import Purpose
from ray_rlhf.records import Lesson, Metrics, Tokens
from ray_rlhf.training.reading import Reader
from ray_rlhf.training.state import State


class Learning(NamedTuple):
    step: int
    backward: Callable[[Tensor], None]


class Objective(ABC):
    per_token = True  # the loss is a mean over tokens, as opposed to pairs

    def __init__(self, reader: Reader) -> None:
        self.reader, self.model, self.forward = reader, reader.model, reader.forward
        self.settings = self.model.config.algorithm

    @abstractmethod
    def loss(self, lessons: list[Lesson]) -> Loss: ...

    def updated(self, step: int) -> None:  # noqa: B027
        """Called after each update, with the trained tensors whole."""

    def save(self, state: State) -> None:  # noqa: B027
        """Add what the method itself needs in order to resume."""

    def restore(self, state: State) -> None:  # noqa: B027
        """The reverse."""

    def means(self, lessons: list[Lesson], learning: Learning | None = None) -> Metrics:
        """The loss and its metrics over all the lessons, whatever the micro-batches."""
        size = sum(scored_lengths(lessons)) if self.per_token else len(lessons)
        padded = [len(one.sequences) * max(len(s.ids) for s in one.sequences) for one in lessons]
        sums: defaultdict[str, float] = defaultdict(float)
        rows: list[tuple[float, int]] = []
        for part, counts in self.reader.micro_batches(range(len(lessons)), padded):
            own = [lessons[index] for index in part]
            with self._dropping_out(own, learning.step) if learning else nullcontext():
                loss = self.loss(own)
            if learning:
                learning.backward(loss.total.sum() * counts / size)
            for name, value in loss.sums().items():
                sums[name] += value * counts
            if counts and not learning:
                sizes = scored_lengths(own) if self.per_token else [1] * len(own)
                rows += [(float(one.sum()), len(one)) for one in loss.total.split(sizes)]
        means = {name: value / size for name, value in self.reader.ranks.totals(sums).items()}
        if not learning:  # rows are independent, where the tokens of one row are not
            squares = sum((total - count * means["loss"]) ** 2 for total, count in rows)
            means["loss_stderr"] = sum(self.reader.ranks.from_all(squares)) ** 0.5 / size
        return means

    def _dropping_out(self, lessons: list[Lesson], step: int) -> AbstractContextManager[None]:
        shared = self.model.config.seed, Purpose.DROPOUT, step
        rows: list[tuple[int, int]] = []
        for lesson in lessons:
            seeds = SeedSequence((*shared, lesson.number)).generate_state(len(lesson.sequences))
            rows += zip(seeds.tolist(), (len(one.ids) for one in lesson.sequences), strict=True)
        return self.model.dropping_out(rows)


def sequences_of(lessons: list[Lesson]) -> list[Tokens]:
    return [sequence for lesson in lessons for sequence in lesson.sequences]


def scored_lengths(lessons: list[Lesson]) -> list[int]:
    return [len(sequence.scored) for sequence in sequences_of(lessons)]
