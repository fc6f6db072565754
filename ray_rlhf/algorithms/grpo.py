"""GRPO (Shao et al. 2024): the baseline is the group's mean, and the KL penalty is in the loss."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
from ray_rlhf.algorithms.losses import clipped_policy_loss, k3
from ray_rlhf.config.algorithms import GRPOSettings


class GRPO(Algorithm):
    settings: GRPOSettings

    @property
    def needs_logprobs(self) -> bool:
        return False

    def advantages(self, experience: Experience) -> tuple[Tensor, Tensor]:
        groups = experience.scores.view(-1, experience.group_size)
        centred = (groups - groups.nanmean(1, keepdim=True)).nan_to_num()
        if self.settings.scale_advantages:
            freedom = ((~groups.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)
            std = (centred.square().sum(1, keepdim=True) / freedom).sqrt()
            centred = centred / (std + 1e-4)
        advantages = centred.view(-1, 1) * experience.mask
        return advantages, torch.zeros_like(advantages)

    def zero_gradient(self, experience: Experience) -> Tensor:
        return experience.tied & (self.kl_coef == 0)

    def loss(self, logprobs: Tensor, values: Tensor, targets: Targets) -> Loss:
        policy, clipped = clipped_policy_loss(
            logprobs, targets.old_logprobs, targets.advantages, *self.clip_range
        )
        metrics = {"policy/clip_fraction": clipped, "loss/policy": policy}
        if not self.kl_coef:
            return Loss(policy, metrics)
        kl = k3(logprobs, targets.reference)
        return Loss(policy + self.kl_coef * kl, metrics | {"loss/kl": kl})
