"""On-policy distillation: a token's advantage is the teacher's log-prob minus the student's."""

from dataclasses import replace

from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
from ray_rlhf.core.records import Outputs


class Distill(Algorithm):
    needs_logprobs = False

    def advantages(self, experience: Experience) -> Tensor:
        """The rewards' part: less the group's mean, or without groups less the batch's."""
        size = experience.group_size if experience.group_size > 1 else len(experience.scores)
        groups = experience.scores.view(-1, size)
        return (groups - groups.nanmean(1, keepdim=True)).nan_to_num().flatten()

    def loss(self, outputs: Outputs, targets: Targets) -> Loss | Tensor:
        # Added here, so that the student's log-probs need no pass of their own.
        advantages = targets.advantages + (targets.teacher - targets.old_logprobs)
        return super().loss(outputs, replace(targets, advantages=advantages))
