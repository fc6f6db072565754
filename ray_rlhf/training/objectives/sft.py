"""Supervised fine-tuning: the cross-entropy of the responses."""

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.records import Lesson
from ray_rlhf.training.objectives.base import Objective, sequences_of


class SFT(Objective):
    def loss(self, lessons: list[Lesson]) -> Loss:
        return Loss(-self.forward(sequences_of(lessons)).logprobs, {})
