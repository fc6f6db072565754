"""Supervised fine-tuning: the cross-entropy of the responses."""

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.core.records import TrainingExample


class SFT(OfflineAlgorithm):
    def loss(self, examples: list[TrainingExample]) -> Loss:
        return Loss(-self.token_logprobs(examples))
