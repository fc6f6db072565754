"""PPO (Schulman et al. 2017), with the KL penalty in each token's reward."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
from ray_rlhf.algorithms.losses import clipped_value_loss
from ray_rlhf.config.algorithms import PPOSettings
from ray_rlhf.core.records import Outputs


class PPO(Algorithm):
    settings: PPOSettings

    def advantages(self, experience: Experience) -> tuple[Tensor, Tensor]:
        mask, scores = experience.mask, experience.scores
        rewards = -self.kl_coef * experience.log_ratio
        rewards[torch.arange(len(mask)), mask.sum(1) - 1] += scores.nan_to_num().float()
        advantages = gae(rewards, experience.values, self.settings.gamma, self.settings.lam)
        real = advantages[mask & ~scores.isnan()[:, None]]
        variance = (real - real.mean()).square().mean()
        whitened = (advantages - real.mean()) / (variance + 1e-8).sqrt()
        return whitened, advantages + experience.values

    def loss(self, outputs: Outputs, targets: Targets) -> Loss:
        policy = self.policy_loss(outputs.logprobs, targets)
        value = clipped_value_loss(
            outputs.values, targets.values, targets.returns, self.settings.value_clip
        )
        metrics = policy.metrics | {"loss/policy": policy.total, "loss/value": value}
        return Loss(policy.total, metrics, critic=self.settings.value_coef * value)

    def freezes_policy(self, step: int) -> bool:
        return step <= self.settings.critic_warmup_steps


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation over [samples, length], with zeros past each end."""
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * following - values
    for position in reversed(range(advantages.shape[1] - 1)):
        advantages[:, position] += gamma * lam * advantages[:, position + 1]
    return advantages
