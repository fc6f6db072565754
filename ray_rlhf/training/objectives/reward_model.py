"""A reward model, from preference pairs."""

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.preferences import reward_model_loss
from ray_rlhf.records import Lesson
from ray_rlhf.training.objectives.base import Objective, sequences_of


class RewardModelling(Objective):
    per_token = False

    def loss(self, lessons: list[Lesson]) -> Loss:
        scores = self.forward(sequences_of(lessons)).view(-1, 2)
        return reward_model_loss(scores, self.settings.center_coef)
