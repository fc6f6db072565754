"""ILQL (Snell et al. 2022): implicit Q-learning on scored text."""

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.offline import OfflineAlgorithm, scored_lengths, sequences_of
from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.core.records import QValues, TrainingExample

_MAX_LOG_WEIGHT = 5.0


class ILQL(OfflineAlgorithm):
    state_name = "targets"

    def loss(self, examples: list[TrainingExample]) -> Loss:
        outputs = self.forward(sequences_of(examples))
        logprobs, heads = outputs.logprobs, outputs.q
        lengths = torch.tensor(scored_lengths(examples), device=logprobs.device)
        last = torch.zeros_like(logprobs, dtype=torch.bool).index_fill(0, lengths.cumsum(0) - 1, 1)
        mean, std = self.model.q_heads.reward_moments
        rewards = (logprobs.new_tensor([example.reward for example in examples]) - mean) / std
        return ilql_loss(logprobs, heads, rewards.repeat_interleave(lengths), last, self.settings)

    def after_update(self, step: int) -> None:
        if step % self.settings.polyak_every == 0:
            self.model.q_heads.update_targets(self.settings.polyak)

    def state_dict(self) -> dict[str, Tensor]:
        return self.model.q_heads.targets.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.model.q_heads.targets.load_state_dict(state)


def ilql_loss(
    logprobs: Tensor, heads: QValues, rewards: Tensor, last: Tensor, settings: ILQLSettings
) -> Loss:
    """All are [tokens], with the responses concatenated. `last` is true at the end of each.

    `rewards` repeats a response's reward for each of its tokens, but only the last token earns it.
    """
    next_value = heads.value.detach().roll(-1)
    q_target = torch.where(last, rewards, settings.gamma * next_value)
    q = (heads.q - q_target).square().sum(0)

    advantage = heads.target - heads.value
    value = torch.where(advantage > 0, settings.tau, 1 - settings.tau) * advantage.square()
    conservative = -heads.q_logprobs.sum(0)
    weight = (settings.loss_beta * advantage.detach()).clamp(max=_MAX_LOG_WEIGHT).exp()
    language = -weight * logprobs
    return Loss(
        q + value + settings.cql_coef * conservative + settings.lm_coef * language,
        {"loss/q": q, "loss/value": value, "loss/cql": conservative, "loss/lm": language},
    )
