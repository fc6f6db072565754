"""GRPO (Shao et al. 2024): a sample against its group's mean, with the KL in the loss."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
from ray_rlhf.algorithms.losses import k3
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
            deviation = (centred.square().sum(1, keepdim=True) / freedom).sqrt()
            centred = centred / (deviation + 1e-4)
        advantages = centred.view(-1, 1) * experience.mask
        return advantages, torch.zeros_like(advantages)

    def zero_gradient(self, experience: Experience) -> Tensor:
        return experience.tied & (self.kl_coef == 0)

    def loss(self, logprobs: Tensor, values: Tensor, targets: Targets) -> Loss:
        policy = super().loss(logprobs, values, targets)
        if not self.kl_coef:
            return Loss(policy.total, policy.metrics | {"loss/policy": policy.total})
        kl = k3(logprobs, targets.reference)
        return Loss(
            policy.total + self.kl_coef * kl,
            policy.metrics | {"loss/policy": policy.total, "loss/kl": kl},
        )
