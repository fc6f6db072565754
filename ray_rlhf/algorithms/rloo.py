"""RLOO (Ahmadian et al. 2024): a leave-one-out baseline, with the KL penalty in the reward."""

from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
from ray_rlhf.config.algorithms import RLOOSettings
from ray_rlhf.core.records import Outputs


class RLOO(Algorithm):
    def __init__(self, settings: RLOOSettings) -> None:
        super().__init__(settings)
        self.needs_logprobs = self.kl_coef > 0

    def advantages(self, experience: Experience) -> Tensor:
        rewards = experience.scores - self.kl_coef * experience.log_ratio.sum(1)
        groups = rewards.view(-1, experience.group_size)
        others = (~groups.isnan()).sum(1, keepdim=True) - 1
        baseline = (groups.nansum(1, keepdim=True) - groups) / others
        # A sample with no score, or alone in its group, is NaN here and gets no advantage.
        return (groups - baseline).nan_to_num().flatten()

    def loss(self, outputs: Outputs, targets: Targets) -> Loss:
        return self.policy_loss(outputs.logprobs, targets)

    def zero_gradient(self, experience: Experience) -> Tensor:
        return experience.tied & (self.kl_coef == 0)
