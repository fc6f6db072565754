"""What an online algorithm is given, and what it must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from ray_rlhf.algorithms.losses import clipped_policy_loss


@dataclass(frozen=True)
class Experience:
    """A step's samples as they stood before any update. Padding holds zeros."""

    mask: Tensor  # [samples, length], true at response tokens
    logprobs: Tensor  # [samples, length]
    reference: Tensor  # [samples, length]
    values: Tensor  # [samples, length]
    scores: Tensor  # [samples], NaN where no reward applied
    group_size: int  # each run of this many samples shares a prompt
    stale: Tensor | None = None  # [samples, length]: the sampler's log-probs, if its weights lagged

    @property
    def log_ratio(self) -> Tensor:
        """Per token; summed over a response, it estimates the KL from the reference."""
        return self.logprobs - self.reference

    @property
    def tied(self) -> Tensor:
        """[samples]: true in each group that has no two different scores."""
        groups = self.scores.view(-1, self.group_size)
        varied = (groups[:, :, None] > groups[:, None]).flatten(1).any(1)  # never true of NaN
        return ~varied.repeat_interleave(self.group_size)


@dataclass(frozen=True)
class Targets:
    """What the loss holds fixed: [samples, length], or [tokens] once selected."""

    advantages: Tensor
    returns: Tensor
    logprobs: Tensor
    reference: Tensor
    values: Tensor

    def select(self, rows: list[int], mask: Tensor, device: torch.device) -> Self:
        """The response tokens of some samples, in order."""
        tensors = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(tensor[rows][mask[rows]].to(device) for tensor in tensors))


@dataclass(frozen=True)
class Loss:
    """For each token, or each pair. The learner divides their sum by the whole update's count."""

    total: Tensor
    metrics: dict[str, Tensor]

    def sums(self) -> dict[str, float]:
        named = {"loss": self.total} | self.metrics
        return {name: values.detach().sum().item() for name, values in named.items()}


class Algorithm(ABC):
    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.kl_coef: float = settings.kl_coef

    @property
    def needs_logprobs(self) -> bool:
        """Whether the advantages depend on the policy's log-probs or values."""
        return True

    @abstractmethod
    def advantages(self, experience: Experience) -> tuple[Tensor, Tensor]:
        """Advantages and the critic's returns, each [samples, length]."""

    def loss(self, logprobs: Tensor, values: Tensor, targets: Targets) -> Loss:
        low, high = self.settings.clip, self.settings.clip_high or self.settings.clip
        loss, clipped = clipped_policy_loss(
            logprobs, targets.logprobs, targets.advantages, low, high
        )
        return Loss(loss, {"policy/clip_fraction": clipped})

    def zero_gradient(self, experience: Experience) -> Tensor:
        """[samples]: true where the scores alone show that the gradient is exactly zero."""
        return torch.zeros(len(experience.scores), dtype=torch.bool)

    def holds_policy(self, step: int) -> bool:
        """Whether only the critic learns at this step."""
        return False

    def targets(self, experience: Experience) -> Targets:
        advantages, returns = self.advantages(experience)
        if experience.stale is not None:  # a truncated importance weight for each token
            ratio = (experience.logprobs - experience.stale).exp()
            advantages = advantages * ratio.clamp(max=self.settings.importance_clip)
        return Targets(
            advantages.float(),
            returns.float(),
            experience.logprobs,
            experience.reference,
            experience.values,
        )

    def adapt_kl_coef(self, kl: float, samples: int) -> None:
        if target := self.settings.kl_target:
            error = min(max(kl / target - 1, -0.2), 0.2)
            self.kl_coef *= max(1 + error * samples / self.settings.kl_horizon, 0.01)
