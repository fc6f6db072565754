"""GRPO (Shao et al. 2024): the baseline is the group's mean, and the KL penalty is in the loss."""

from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience
from ray_rlhf.config.algorithms import GRPOSettings


class GRPO(Algorithm):
    settings: GRPOSettings
    needs_logprobs = False

    def advantages(self, experience: Experience) -> Tensor:
        groups = experience.scores.view(-1, experience.group_size)
        centred = (groups - groups.nanmean(1, keepdim=True)).nan_to_num()
        if self.settings.scale_advantages:
            freedom = ((~groups.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)
            std = (centred.square().sum(1, keepdim=True) / freedom).sqrt()
            # A failure gets the least that any score could, as a reward may have no known worst.
            failed = (experience.failed & ~experience.tied).view_as(groups)
            centred = (centred / (std + 1e-4)).where(~failed, -freedom / (freedom + 1).sqrt())
        return centred.flatten()

    def zero_gradient(self, experience: Experience) -> Tensor:
        return experience.tied & (self.kl_coef == 0)
