"""The offline methods: for each, the passes of the model that its loss in `algorithms` needs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.ilql import ilql_loss
from ray_rlhf.algorithms.preferences import dpo_loss, reward_model_loss
from ray_rlhf.config.base import chosen
from ray_rlhf.models.batching import pack
from ray_rlhf.records import Lesson, Metrics, Tokens

Forward = Callable[[list[Tokens]], Any]  # the model, or the engine that wraps it


class Objective(ABC):
    per_token = True  # the loss is a mean over tokens, as opposed to pairs

    def __init__(self, model: Any) -> None:
        self.model, self.settings = model, model.config.algorithm

    @abstractmethod
    def loss(self, forward: Forward, lessons: list[Lesson]) -> Loss: ...

    def updated(self, step: int) -> None:  # noqa: B027
        """Called after each update."""

    def means(
        self,
        lessons: list[Lesson],
        forward: Forward,
        backward: Callable[[Tensor], None] = lambda loss: None,
    ) -> Metrics:
        """The loss and its metrics over all the lessons, whatever the micro-batches."""
        size = sum(_lengths(lessons)) if self.per_token else len(lessons)
        padded = [len(one.sequences) * max(len(s.ids) for s in one.sequences) for one in lessons]
        budget = chosen(self.model.config.learner.micro_batch_tokens)
        sums: defaultdict[str, float] = defaultdict(float)
        for part in pack(range(len(lessons)), padded, budget):
            loss = self.loss(forward, [lessons[index] for index in part])
            backward(loss.total.sum() / size)
            for name, value in loss.sums().items():
                sums[name] += value
        return {name: value / size for name, value in sums.items()}


class SFT(Objective):
    def loss(self, forward: Forward, lessons: list[Lesson]) -> Loss:
        return Loss(-forward(_sequences(lessons)).logprobs, {})


class RewardModelling(Objective):
    per_token = False

    def loss(self, forward: Forward, lessons: list[Lesson]) -> Loss:
        scores = forward(_sequences(lessons)).view(-1, 2)
        return reward_model_loss(scores, self.settings.center_coef)


class DPO(Objective):
    per_token = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.reference: dict[int, list[float]] = {}  # by lesson, from the first time it is met

    def loss(self, forward: Forward, lessons: list[Lesson]) -> Loss:
        sequences = _sequences(lessons)
        new = any(lesson.number not in self.reference for lesson in lessons)
        with self.model.after_reference(sequences) if new else nullcontext() as computed:
            logprobs = _pair_sums(forward(sequences).logprobs, lessons)
        if computed is not None:
            for lesson, pair in zip(lessons, _pair_sums(computed, lessons).tolist(), strict=True):
                self.reference.setdefault(lesson.number, pair)
        reference = logprobs.new_tensor([self.reference[lesson.number] for lesson in lessons])
        return dpo_loss(logprobs, reference, self.settings.beta)


class ILQL(Objective):
    def loss(self, forward: Forward, lessons: list[Lesson]) -> Loss:
        logprobs, _, heads = forward(_sequences(lessons))
        lengths = torch.tensor(_lengths(lessons), device=logprobs.device)
        last = torch.zeros_like(logprobs, dtype=torch.bool).index_fill(0, lengths.cumsum(0) - 1, 1)
        mean, deviation = self.model.q_heads.reward_moments
        rewards = (logprobs.new_tensor([lesson.reward for lesson in lessons]) - mean) / deviation
        return ilql_loss(logprobs, heads, rewards.repeat_interleave(lengths), last, self.settings)

    def updated(self, step: int) -> None:
        if step % self.settings.polyak_every == 0:
            self.model.q_heads.follow(self.settings.polyak)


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
