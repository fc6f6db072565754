"""The base class of the online algorithms, and the tensors that they are given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ray_rlhf.algorithms import losses
from ray_rlhf.algorithms.state import Stateful
from ray_rlhf.config.algorithms import Aggregation
from ray_rlhf.core.records import Outputs


@dataclass(frozen=True)
class Experience:
    """A step's samples as tensors, before any update. Padding is zeros."""

    mask: Tensor  # [samples, length], true at response tokens
    logprobs: Tensor  # [samples, length]
    reference: Tensor  # [samples, length]; zeros with `kl_coef: 0`, unless `needs_reference`
    values: Tensor  # [samples, length]
    scores: Tensor  # [samples], NaN where no reward applied
    group_size: int  # so many consecutive samples share a prompt
    rollout_logprobs: Tensor  # [samples, length]: the sampler's
    teacher: Tensor  # [samples, length]; zeros except in distillation
    failed: Tensor  # [samples], true where a reward failed; `scores` ranks those last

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

    def clone(self) -> Self:
        tensors = {k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Targets:
    """The constants of one micro-batch's loss. Each tensor is [tokens]: its responses, in a row."""

    advantages: Tensor
    returns: Tensor
    old_logprobs: Tensor  # the policy's before this step's first update
    reference: Tensor
    values: Tensor
    rollout_logprobs: Tensor
    teacher: Tensor
    lengths: list[int]  # of each response, or of each of an agent's sequences

    def per_token(self, per_sample: Tensor) -> Tensor:
        """[samples] -> [tokens]: each token gets its sample's value."""
        repeats = torch.tensor(self.lengths, device=per_sample.device)
        return per_sample.repeat_interleave(repeats, output_size=sum(self.lengths))

    def sample_mean(self, values: Tensor) -> Tensor:
        """[tokens] -> [tokens]: each token gets the mean over its sample."""
        return self.per_token(torch.stack([row.mean() for row in values.split(self.lengths)]))


@dataclass(frozen=True)
class Loss:
    """A loss for each token or example, with metrics of the same shape. The learner averages."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    critic: Tensor | None = None  # is added to `total`, but without importance weights


class Algorithm(Stateful, ABC):
    """An online algorithm. `advantages` sees a whole step, and `loss` one micro-batch."""

    trains_on = "prompts"
    needs_logprobs = True  # whether `advantages` reads the policy's log-probs or values
    needs_entropy = False  # whether `loss` gets `outputs.entropy`
    needs_reference = False  # whether the reference runs even with `kl_coef: 0`
    # A value head, on the policy's adapter or on a separate one. It fills each record's `values`.
    needs_critic: Literal["shared", "separate"] | None = None

    def __init__(self, settings: Any, **args: Any) -> None:
        super().__init__(**args)
        self.settings = settings
        self.kl_coef: float = settings.kl_coef

    def aggregation(self) -> Aggregation:
        """How the learner turns the tokens' losses into one."""
        return self.settings.aggregation

    @abstractmethod
    def advantages(self, experience: Experience) -> Tensor | tuple[Tensor, Tensor]:
        """[samples] or [samples, length]. With a critic, also its returns, [samples, length]."""

    def loss(self, outputs: Outputs, targets: Targets) -> Loss | Tensor:
        """The loss of each token. The default is the policy loss, with the KL penalty by k3."""
        policy = self.policy_loss(outputs.logprobs, targets)
        metrics = policy.metrics | {"loss/policy": policy.total}
        if not self.kl_coef:
            return Loss(policy.total, metrics)
        kl = losses.k3(outputs.logprobs, targets.reference)
        return Loss(policy.total + self.kl_coef * kl, metrics | {"loss/kl": kl})

    def policy_loss(self, logprobs: Tensor, targets: Targets) -> Loss:
        """The loss that `algorithm.loss` names."""
        settings, advantages = self.settings, targets.advantages
        log_ratio = logprobs - targets.old_logprobs
        if settings.loss == "sapo":
            taus = settings.sapo_tau_positive, settings.sapo_tau_negative
            return Loss(losses.sapo_loss(log_ratio, advantages, *taus))
        if settings.loss == "cispo":
            loss, clipped = losses.cispo_loss(logprobs, log_ratio, advantages, settings.cispo_cap)
            return Loss(loss, {"policy/clip_fraction": clipped})
        if settings.loss == "gspo":  # the sample's ratio, in the form that allows token advantages
            log_ratio = targets.sample_mean(log_ratio.detach()) + (logprobs - logprobs.detach())
        low, high = settings.clip, settings.clip_high or settings.clip
        loss, clipped = losses.clipped_policy_loss(log_ratio, advantages, low, high)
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
