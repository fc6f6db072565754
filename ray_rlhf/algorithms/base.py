"""The base class of the online algorithms, and the tensors that they are given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from ray_rlhf.algorithms.losses import clipped_policy_loss


@dataclass(frozen=True)
class Experience:
    """A step's samples as tensors, before any update. Padding is zeros."""

    mask: Tensor  # [samples, length], true at response tokens
    logprobs: Tensor  # [samples, length]
    reference: Tensor  # [samples, length]
    values: Tensor  # [samples, length]
    scores: Tensor  # [samples], NaN where no reward applied
    group_size: int  # so many consecutive samples share a prompt
    rollout_logprobs: Tensor | None = None  # [samples, length]: the sampler's, if off-policy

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
    """The constants of the loss: [samples, length], or [tokens] after `select`."""

    advantages: Tensor
    returns: Tensor
    old_logprobs: Tensor
    reference: Tensor
    values: Tensor

    def select(self, rows: list[int], mask: Tensor, device: torch.device) -> Self:
        """The response tokens of some samples, concatenated."""
        tensors = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(tensor[rows][mask[rows]].to(device) for tensor in tensors))


@dataclass(frozen=True)
class Loss:
    """A loss for each token or pair. The learner divides the sum by the whole update's count."""

    total: Tensor
    metrics: dict[str, Tensor]

    def sums(self) -> dict[str, float]:
        named = {"loss": self.total} | self.metrics
        return {name: values.detach().sum().item() for name, values in named.items()}


class Algorithm(ABC):
    """`advantages` takes a step's `Experience`, and `loss` takes one micro-batch's log-probs."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.kl_coef: float = settings.kl_coef

    @property
    def needs_logprobs(self) -> bool:
        """Whether the advantages depend on the policy's log-probs or values."""
        return True

    @property
    def clip_range(self) -> tuple[float, float]:
        """How far the probability ratio may fall below 1, and rise above it."""
        return self.settings.clip, self.settings.clip_high or self.settings.clip

    @abstractmethod
    def advantages(self, experience: Experience) -> tuple[Tensor, Tensor]:
        """Advantages and the critic's returns, each [samples, length]."""

    def loss(self, logprobs: Tensor, values: Tensor, targets: Targets) -> Loss:
        """The loss of each token. All tensors are [tokens]. The default is PPO's policy loss."""
        loss, clipped = clipped_policy_loss(
            logprobs, targets.old_logprobs, targets.advantages, *self.clip_range
        )
        return Loss(loss, {"policy/clip_fraction": clipped})

    def zero_gradient(self, experience: Experience) -> Tensor:
        """[samples]: true where the scores alone show that the gradient is exactly zero."""
        return torch.zeros(len(experience.scores), dtype=torch.bool)

    def freezes_policy(self, step: int) -> bool:
        """Whether only the critic learns at this step."""
        return False

    def adapt_kl_coef(self, kl: float, samples: int) -> None:
        if target := self.settings.kl_target:
            error = min(max(kl / target - 1, -0.2), 0.2)
            self.kl_coef *= max(1 + error * samples / self.settings.kl_horizon, 0.01)
