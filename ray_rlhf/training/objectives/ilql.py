"""ILQL (Snell et al. 2022): its heads' passes, and their targets."""

import torch

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.ilql import ilql_loss
from ray_rlhf.records import Lesson
from ray_rlhf.training.objectives.base import Objective, scored_lengths, sequences_of
from ray_rlhf.training.state import State


class ILQL(Objective):
    def loss(self, lessons: list[Lesson]) -> Loss:
        logprobs, _, heads = self.forward(sequences_of(lessons))
        lengths = torch.tensor(scored_lengths(lessons), device=logprobs.device)
        last = torch.zeros_like(logprobs, dtype=torch.bool).index_fill(0, lengths.cumsum(0) - 1, 1)
        mean, deviation = self.model.q_heads.reward_moments
        rewards = (logprobs.new_tensor([lesson.reward for lesson in lessons]) - mean) / deviation
        return ilql_loss(logprobs, heads, rewards.repeat_interleave(lengths), last, self.settings)

    def updated(self, step: int) -> None:
        if step % self.settings.polyak_every == 0:
            self.model.q_heads.follow(self.settings.polyak)

    def save(self, state: State) -> None:
        state.put("targets", self.model.q_heads.targets.state_dict())

    def restore(self, state: State) -> None:
        self.model.q_heads.targets.load_state_dict(state.get("targets"))
