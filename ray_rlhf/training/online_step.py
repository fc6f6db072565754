"""One step of an online algorithm: its minibatches, log-probs, updates and metrics."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np
import torch

from ray_rlhf.algorithms.base import Algorithm, Experience
from ray_rlhf.config.specs import OnlineSpec
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.records import Metrics, Sample, Weights
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.models.policy import Policy
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.model_runner import ModelRunner, scatter
from ray_rlhf.training.sampler_check import check_vllm_gap, logprob_gap
from ray_rlhf.training.token_loss import (
    Advantages,
    Minibatch,
    UpdateLoss,
    select_targets,
    with_own_logprobs,
)

_SAMPLES_CHECKED = 4  # for `policy/logprob_gap` on an off-policy step


@dataclass
class OnlineStep:
    """The learner makes one for each step, and calls its methods in their order here."""

    spec: OnlineSpec
    algorithm: Algorithm
    engine: Engine
    runner: ModelRunner
    runs_reference: bool
    number: int
    rate: float
    samples: list[Sample]
    experience: Experience  # its log-probs and values start as zeros, and are filled in later
    stale: bool  # earlier weights sampled it
    rollout_weights: Weights | None  # those weights, if they are still kept

    def __post_init__(self) -> None:
        self.policy: Policy = self.runner.model
        self.ranks, algorithm = self.engine.ranks, self.algorithm
        self.needs_entropy = algorithm.settings.entropy_coef > 0 or algorithm.needs_entropy
        # [samples]: true if the policy must run on the sample.
        self.needed = ~algorithm.zero_gradient(self.experience.clone())
        self.needed |= self.runs_reference or self.needs_entropy
        # [samples, length]: of the tokens that top-k and top-p kept, or else zeros.
        self.log_mass = torch.zeros(self.experience.mask.shape)

    def make_minibatches(self) -> list[Minibatch]:
        """One for each update. None is empty, because Adam moves on a zero gradient too."""
        spec, settings = self.spec, self.algorithm.settings
        scored = (~self.experience.scores.isnan()).tolist()
        needed, failed = self.needed.tolist(), self.experience.failed.tolist()
        rows = [
            row
            for row, sample in enumerate(self.samples)
            if scored[row] or (spec.has_teacher and not sample.response.failed)
            if sample.response.ended or failed[row] or not settings.mask_truncated
        ]
        random = np.random.default_rng((self.policy.spec.seed, Purpose.MINIBATCH, self.number))
        epochs = [random.permutation(rows) for _ in range(spec.epochs)]
        # Their size follows the step's. They are even, or one sample could get a whole update.
        size = Fraction(spec.minibatch_size * len(self.samples), spec.batch_size)
        count = min(math.ceil(len(rows) / size), len(rows))
        parts = [part.tolist() for epoch in epochs if rows for part in np.array_split(epoch, count)]
        return [
            Minibatch(
                [row for row in part if needed[row]] or part[:1],
                len(part),
                sum(self.samples[row].response.length for row in part),
            )
            for part in parts
        ]

    def compute_logprobs(self, minibatches: list[Minibatch], teacher: list[list[float]]) -> bool:
        """Fill in the log-probs of the reference, the teacher and the policy, and the values.

        With one update per step, the old log-probs equal that update's forward pass. They are then
        left for `update` to fill in, and this returns true.
        """
        experience, compute = self.experience, self.runner.compute_logprobs
        self.needed[[row for minibatch in minibatches for row in minibatch.rows]] = True
        rows = self.needed.nonzero()[:, 0].tolist()
        one_update = [len(minibatch.rows) for minibatch in minibatches] == [len(rows)]
        deferred = one_update and not self.stale and not self.algorithm.needs_logprobs
        if self.runs_reference:
            experience.reference.copy_(compute(self.samples, reference=True)[0])
        if self.spec.has_teacher:
            experience.teacher.copy_(self.runner.teacher_logprobs(self.samples, teacher))
        if rows and not deferred:
            found = compute(self.samples, rows=rows, as_sampled=True)
            experience.logprobs.copy_(found.logprobs)
            experience.values.copy_(found.values)
            self.log_mass.copy_(found.log_mass)
            self.follow_policy()
        return deferred

    def follow_policy(self) -> None:
        """Shift the reference's and the teacher's log-probs as top-k or top-p shifted the policy's.

        So their differences from it, and every KL, stay those of the whole distributions.
        """
        self.experience.reference.sub_(self.log_mass)
        self.experience.teacher.sub_(self.log_mass)

    def update(
        self, minibatch: Minibatch, advantages: Advantages, deferred: bool
    ) -> Metrics | None:
        """One optimiser update. Returns None if it was skipped as not finite."""
        if self.algorithm.kl_coef and not self.runs_reference:
            raise RunError("the algorithm raised kl_coef from 0, so it should set needs_reference")
        means, norm = self.engine.update(
            partial(self._accumulate_gradient, minibatch, advantages, deferred),
            self.rate,
            freeze_policy=self.algorithm.freezes_policy(self.number),
        )
        return None if norm is None else {**means, "grad_norm": norm}

    def _accumulate_gradient(
        self, minibatch: Minibatch, advantages: Advantages, deferred: bool
    ) -> Metrics:
        """Run this rank's micro-batches forwards and backwards, and return the loss's metrics."""
        samples, experience = self.samples, self.experience
        if deferred:  # an update that overflowed is repeated
            experience.logprobs.zero_()
            self.log_mass.zero_()
        off_policy = self.stale or self.spec.sampler_rounds_differently
        loss = UpdateLoss(self.algorithm, minibatch, self.policy.limits.response, off_policy)
        for batch in self.runner.sample_batches(minibatch.rows, samples):
            pieces, weight = batch
            outputs = self.engine.forward(
                batch.sequences, entropy=self.needs_entropy, as_sampled=True
            )
            targets = select_targets(experience, advantages, pieces, outputs.logprobs.device)
            if deferred:
                targets = with_own_logprobs(targets, outputs)
            if deferred and weight:
                scatter(experience.logprobs, pieces, outputs.logprobs)
                if outputs.log_mass is not None:
                    scatter(self.log_mass, pieces, outputs.log_mass)
            sample_lengths = [samples[piece.row].response.length for piece in pieces]
            self.engine.backward(loss.share(outputs, targets, sample_lengths, weight))
        if deferred:
            self.ranks.all_reduce(experience.logprobs)
            if self.policy.top:
                self.ranks.all_reduce(self.log_mass)
        metrics = self.ranks.sum_metrics(loss.metrics)
        if "policy/importance" in metrics:  # a skipped row has no weights
            computed = sum(samples[row].response.length for row in minibatch.rows)
            metrics["policy/importance"] *= minibatch.tokens / computed
        return metrics

    def compute_metrics(self, updates: list[Metrics | None]) -> Metrics:
        """Also adapts the KL coefficient for the next step."""
        experience, sampled = self.experience, self.experience.rollout_logprobs
        applied = [update for update in updates if update]
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if applied:
            metrics = {
                name: fmean(update[name] for update in applied if name in update)
                for name in applied[0]
            }
        computed = experience.mask & self.needed[:, None]
        gap = (experience.logprobs - sampled)[computed].abs().mean().item()
        compared = list(compress(self.samples, self.needed.tolist()))
        if self.stale:
            metrics["policy/stale_gap"], gap = gap, math.nan
        if self.rollout_weights:  # compare a few samples under the sampler's weights
            compared = self.samples[:: math.ceil(len(self.samples) / _SAMPLES_CHECKED)]
            with self.engine.using(self.rollout_weights):
                gap = logprob_gap(self.runner, compared)
        if self.spec.sampled_by_vllm:
            check_vllm_gap(self.runner, compared, gap)
        kl = experience.log_ratio.sum(1).mean().item() if self.runs_reference else math.nan
        metrics |= {
            "kl/mean": kl,
            "kl/coef": self.algorithm.kl_coef,
            "policy/entropy": -sampled[experience.mask].mean().item(),
            "policy/logprob_gap": gap,
            "learning_rate": self.rate,
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
            **self.engine.metrics(),
            **hardware.peak_memory(),
        }
        if self.spec.has_teacher:
            gaps = experience.logprobs - experience.teacher
            metrics["teacher_kl"] = gaps[experience.mask].mean().item()
        if math.isfinite(kl):
            self.algorithm.adapt_kl_coef(kl, len(self.samples))
        return metrics
