"""The offline methods: for each, the passes of the model that its loss in `algorithms` needs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from numpy.random import SeedSequence
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.ilql import ilql_loss
from ray_rlhf.algorithms.preferences import dpo_loss, reward_model_loss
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
        size = sum(_lengths(lessons)) if self.per_token else len(lessons)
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
                sizes = _lengths(own) if self.per_token else [1] * len(own)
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


class SFT(Objective):
    def loss(self, lessons: list[Lesson]) -> Loss:
        return Loss(-self.forward(_sequences(lessons)).logprobs, {})


class RewardModelling(Objective):
    per_token = False

    def loss(self, lessons: list[Lesson]) -> Loss:
        scores = self.forward(_sequences(lessons)).view(-1, 2)
        return reward_model_loss(scores, self.settings.center_coef)


class DPO(Objective):
    per_token = False

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.reference: dict[int, list[float]] = {}  # by lesson, from the first time it is met
        self.fresh: dict[int, list[float]] | None = None  # while lessons with new ones are read

    def means(self, lessons: list[Lesson], learning: Learning | None = None) -> Metrics:
        """All ranks run the reference or none does, as ZeRO-3 needs."""
        self.fresh = None if all(one.number in self.reference for one in lessons) else {}
        means = super().means(lessons, learning)
        for theirs in self.reader.ranks.from_all(self.fresh or {}):
            self.reference.update(theirs)
        return means

    def save(self, state: State) -> None:
        """Computed again in other company, they would round otherwise. Held-out rows may change."""
        trained = {number: pair for number, pair in self.reference.items() if number >= 0}
        rows, logprobs = torch.tensor([*trained]), torch.tensor([*trained.values()])
        state.put("reference", {"rows": rows, "logprobs": logprobs})

    def restore(self, state: State) -> None:
        rows, logprobs = (state.get("reference")[name].tolist() for name in ("rows", "logprobs"))
        self.reference = dict(zip(rows, logprobs, strict=True))

    def loss(self, lessons: list[Lesson]) -> Loss:
        sequences, fresh = _sequences(lessons), self.fresh
        with nullcontext() if fresh is None else self.model.after_reference(sequences) as computed:
            logprobs = _pair_sums(self.forward(sequences).logprobs, lessons)
        if fresh is not None and computed is not None:
            for lesson, pair in zip(lessons, _pair_sums(computed, lessons).tolist(), strict=True):
                fresh[lesson.number] = self.reference.setdefault(lesson.number, pair)
        reference = logprobs.new_tensor([self.reference[lesson.number] for lesson in lessons])
        return dpo_loss(logprobs, reference, self.settings.beta)


class ILQL(Objective):
    def loss(self, lessons: list[Lesson]) -> Loss:
        logprobs, _, heads = self.forward(_sequences(lessons))
        lengths = torch.tensor(_lengths(lessons), device=logprobs.device)
        last = torch.zeros_like(logprobs, dtype=torch.bool).index_fill(0, lengths.cumsum(0) - 1, 1)
        mean, deviation = self.model.q_heads.reward_moments
        rewards = (logprobs.new_tensor([lesson.reward for lesson in lessons]) - mean) / deviation
        return ilql_loss(logprobs, heads, rewards.repeat_interleave(lengths), last, self.settings)

    def updated(self, step: int) -> None:
        if step % self.settings.polyak_every == 0:
            self.model.q_heads.follow(self.settings.polyak)

    def save(self, state: State) -> None:
        state.put("targets", self.model.q_heads.targets.state_dict())

    def restore(self, state: State) -> None:
        self.model.q_heads.targets.load_state_dict(state.get("targets"))


OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SFT,
    "reward_model": RewardModelling,
    "dpo": DPO,
    "ilql": ILQL,
}


def _sequences(lessons: list[Lesson]) -> list[Tokens]:
    return [sequence for lesson in lessons for sequence in lesson.sequences]


def _lengths(lessons: list[Lesson]) -> list[int]:
    return [len(sequence.scored) for sequence in _sequences(lessons)]


def _pair_sums(logprobs: Tensor, lessons: list[Lesson]) -> Tensor:
    """[tokens] -> [pairs, 2]."""
    return torch.stack([one.sum() for one in logprobs.split(_lengths(lessons))]).view(-1, 2)
