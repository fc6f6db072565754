"""From an online algorithm's advantages and per-token loss to the scalar that is minimised."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Algorithm, Experience, Targets
from ray_rlhf.algorithms.custom import checked_loss
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.records import Outputs
from ray_rlhf.training.model_runner import Piece, gather


class Advantages(NamedTuple):
    """Each is [samples, length]."""

    advantages: Tensor
    returns: Tensor


class Minibatch(NamedTuple):
    rows: list[int]  # without those whose gradient is known to be zero
    samples: int  # with them
    tokens: int  # of all its responses


def compute_advantages(algorithm: Algorithm, experience: Experience) -> Advantages:
    """The algorithm gets a copy, so nothing that it does to the tensors reaches the metrics."""
    found, mask = algorithm.advantages(experience.clone()), experience.mask
    advantages, returns = found if isinstance(found, tuple) else (found, torch.zeros(mask.shape))
    shape = advantages.shape if isinstance(advantages, Tensor) else None
    if shape not in (mask.shape, mask.shape[:1]):
        raise RunError(
            f"the algorithm's advantages should be a tensor of shape {list(mask.shape[:1])} or "
            f"{list(mask.shape)}, not {repr(advantages) if shape is None else list(shape)!s:.80}"
        )
    advantages = advantages.detach().view(len(mask), -1).expand(mask.shape)
    return Advantages(advantages.float(), returns.float())


def select_targets(
    experience: Experience, advantages: Advantages, pieces: list[Piece], device: torch.device
) -> Targets:
    def tokens(padded: Tensor) -> Tensor:
        return gather(padded, pieces).to(device)

    return Targets(
        advantages=tokens(advantages.advantages),
        returns=tokens(advantages.returns),
        old_logprobs=tokens(experience.logprobs),
        reference=tokens(experience.reference),
        values=tokens(experience.values),
        rollout_logprobs=tokens(experience.rollout_logprobs),
        teacher=tokens(experience.teacher),
        lengths=[len(piece.tokens.scored) for piece in pieces],
    )


def with_own_logprobs(targets: Targets, outputs: Outputs) -> Targets:
    """For a step's only update, whose own forward pass gives the old log-probs."""
    shift = 0 if outputs.log_mass is None else outputs.log_mass
    return replace(
        targets,
        old_logprobs=outputs.logprobs.detach().clone(),
        reference=targets.reference - shift,
        teacher=targets.teacher - shift,
    )


class UpdateLoss:
    """The loss of one optimiser update. Each micro-batch gives a share, and the shares add up.

    `limit` is the longest that a response may be. `off_policy` samples are stale, or vLLM's, or
    were drawn in 16 bits, where the sampler and the learner round differently.
    """

    def __init__(
        self, algorithm: Algorithm, minibatch: Minibatch, limit: int, off_policy: bool
    ) -> None:
        self.algorithm, self.settings, self.minibatch = algorithm, algorithm.settings, minibatch
        self.importance = self.settings.importance
        if self.importance == "auto":
            self.importance = "truncate" if off_policy else "none"
        self.aggregation = algorithm.aggregation()
        samples, tokens = minibatch.samples, minibatch.tokens
        divisors = {"token": tokens, "sequence": samples, "constant": samples * limit}
        self.divisor = divisors[self.aggregation]
        self.metrics: defaultdict[str, float] = defaultdict(float)  # this rank's shares so far

    def share(
        self, outputs: Outputs, targets: Targets, sample_lengths: list[int], weight: int
    ) -> Tensor:
        """`sample_lengths` has that of each sequence's whole sample. A filler's `weight` is 0."""
        aggregate = partial(self._aggregate, targets, sample_lengths)
        weights = importance_weights(self.importance, self.settings, targets)
        returned, count = self.algorithm.loss(outputs, targets), len(outputs.logprobs)
        advice = "targets.per_token gives each token its sample's value"
        loss = checked_loss(returned, count, "tokens", advice)
        total, metrics = loss.total, dict(loss.metrics)
        if weights is not None:
            total, metrics["policy/importance"] = total * weights, weights
        if loss.critic is not None:
            total = total + loss.critic
        share = aggregate(total)
        if outputs.entropy is not None:
            metrics["policy/exact_entropy"] = outputs.entropy
            bonus = outputs.entropy if weights is None else outputs.entropy * weights
            share = share - self.settings.entropy_coef * bonus.sum() / self.minibatch.tokens
        self.metrics["loss"] += share.item() * weight
        for name, values in metrics.items():
            if name.startswith("loss/"):
                self.metrics[name] += aggregate(values.detach()).item() * weight
            else:
                self.metrics[name] += values.sum().item() * weight / self.minibatch.tokens
        return share * weight

    def _aggregate(self, targets: Targets, sample_lengths: list[int], values: Tensor) -> Tensor:
        if self.aggregation == "sequence":
            values = values / targets.per_token(values.new_tensor(sample_lengths))
        return values.sum() / self.divisor


def importance_weights(kind: str, settings: OnlineSettings, targets: Targets) -> Tensor | None:
    """[tokens]: π_learner / π_sampler, truncated or masked."""
    if kind == "none":
        return None
    ratio = (targets.old_logprobs - targets.rollout_logprobs).exp()
    if kind == "truncate":
        return ratio.clamp(max=settings.importance_clip)
    inside = (ratio >= settings.importance_floor) & (ratio <= settings.importance_clip)
    return torch.where(inside, ratio, 0.0)
