"""PPO as an algorithm of your own, with a critic. It trains the adapter that `name: ppo` trains.

ray-rlhf train demo 'algorithm={name: custom, path: "examples/ppo_with_critic.py:PPO", epochs: 4}'
"""

import torch

import ray_rlhf


class PPO(ray_rlhf.Algorithm):
    needs_critic = "shared"  # a value head on the policy's adapter

    # `algorithm.args` can set these.
    gamma, lam = 1.0, 0.95
    value_clip, value_coef = 0.2, 0.1

    def advantages(self, experience):
        """Generalised advantage estimation. Every tensor is [samples, length], padded with 0."""
        mask, scores, values = experience.mask, experience.scores, experience.values

        # Each token pays the KL penalty, and a response's last token earns its score.
        rewards = -self.kl_coef * experience.log_ratio
        rewards[torch.arange(len(mask)), mask.sum(1) - 1] += scores.nan_to_num().float()

        next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
        advantages = rewards + self.gamma * next_values - values
        for position in reversed(range(mask.shape[1] - 1)):
            advantages[:, position] += self.gamma * self.lam * advantages[:, position + 1]

        scored = advantages[mask & ~scores.isnan()[:, None]]
        variance = (scored - scored.mean()).square().mean()
        whitened = (advantages - scored.mean()) / (variance + 1e-8).sqrt()
        return whitened, advantages + values  # the second is the critic's target

    def loss(self, outputs, targets):
        """The clipped policy loss and the clipped value loss. Every tensor is [tokens]."""
        policy = self.policy_loss(outputs.logprobs, targets)

        old, limit = targets.values, self.value_clip
        clipped = old + (outputs.values - old).clamp(-limit, limit)
        errors = (outputs.values - targets.returns).square(), (clipped - targets.returns).square()
        value = 0.5 * torch.maximum(*errors)

        metrics = policy.metrics | {"loss/policy": policy.total, "loss/value": value}
        return ray_rlhf.Loss(policy.total, metrics, critic=self.value_coef * value)
