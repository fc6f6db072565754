"""A Bradley-Terry reward model, trained on preference pairs."""

from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.losses import bradley_terry_loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm, sequences_of
from ray_rlhf.core.records import TrainingExample


class RewardModelling(OfflineAlgorithm):
    per_token = False

    def loss(self, examples: list[TrainingExample]) -> Loss:
        scores = self.forward(sequences_of(examples)).view(-1, 2)
        return reward_model_loss(scores, self.settings.center_coef)


def reward_model_loss(scores: Tensor, center_coef: float) -> Loss:
    """scores [pairs, 2], chosen first. Ranking fixes only their gap, so a penalty centres them."""
    loss, metrics = bradley_terry_loss(scores)
    return Loss(loss + center_coef * scores.sum(1).square(), metrics)
