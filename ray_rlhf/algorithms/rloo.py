"""RLOO (Ahmadian et al. 2024): a leave-one-out baseline, with the KL penalty in the reward."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience


class RLOO(Algorithm):
    @property
    def needs_logprobs(self) -> bool:
        return self.kl_coef > 0

    def advantages(self, experience: Experience) -> tuple[Tensor, Tensor]:
        rewards = experience.scores - self.kl_coef * experience.log_ratio.sum(1)
        groups = rewards.view(-1, experience.group_size)
        others = (~groups.isnan()).sum(1, keepdim=True) - 1
        baseline = (groups.nansum(1, keepdim=True) - groups) / others
        # A sample with no score, or alone in its group, is NaN here and gets no advantage.
        advantages = (groups - baseline).nan_to_num().view(-1, 1) * experience.mask
        return advantages, torch.zeros_like(advantages)

    def zero_gradient(self, experience: Experience) -> Tensor:
        return experience.tied & (self.kl_coef == 0)
