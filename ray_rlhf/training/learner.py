"""The learner of the online algorithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ray_rlhf import algorithms, hardware
from ray_rlhf.algorithms.base import Experience
from ray_rlhf.algorithms.scores import ScoreShaper, failures_last
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.errors import RunError
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Metrics, Sample, Weights
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.lr_schedule import learning_rate
from ray_rlhf.training.model_runner import (
    ModelRunner,
    response_mask,
    rollout_logprobs,
    scatter_rows,
)
from ray_rlhf.training.sampler_check import check_vllm_gap, logprob_gap
from ray_rlhf.training.state import State
from ray_rlhf.training.token_loss import (
    Advantages,
    Minibatch,
    UpdateLoss,
    compute_advantages,
    select_targets,
    with_own_logprobs,
)
from ray_rlhf.training.weight_history import WeightHistory

_SAMPLES_CHECKED = 4  # for `policy/logprob_gap` on an off-policy step


@dataclass(frozen=True)
class _Batch:
    """One step's samples."""

    samples: list[Sample]
    experience: Experience  # its log-probs and values start as zeros, and are filled in later
    needed: Tensor  # [samples]: true if the policy must run on the sample
    rollout_weights: Weights | None  # the weights that sampled it, if not the latest
    log_mass: Tensor  # [samples, length]: of the tokens that top-k and top-p kept, or else zeros

    def follow_policy(self) -> None:
        """Shift the reference's and the teacher's log-probs as top-k or top-p shifted the policy's.

        So their differences from it, and every KL, stay those of the whole distributions.
        """
        self.experience.reference.sub_(self.log_mass)
        self.experience.teacher.sub_(self.log_mass)


class Learner:
    """Scored samples go in, and the step's metrics come out. `weights` exports the new policy.

    With `measures_kl`, the reference model runs even if there is no KL penalty.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks = SINGLE_RANK,
        start: State | None = None,
        measures_kl: bool = False,
    ) -> None:
        assert isinstance(config.algorithm, OnlineSettings)
        self.config, self.settings, self.ranks = config, config.algorithm, ranks
        self.algorithm = algorithm = algorithms.build(config.algorithm)
        self.needs_entropy = self.settings.entropy_coef > 0 or algorithm.needs_entropy
        self.policy = Policy(config, learning=True)
        self.engine = Engine(self.policy, config, ranks, start)
        self.runner = ModelRunner(self.policy, self.engine.forward, ranks)
        self.shaper = ScoreShaper(config.algorithm)
        self.history = WeightHistory(config.rollout.max_staleness)
        self.step = 0
        if start:
            self._restore(start)
        penalises = algorithm.kl_coef > 0 or self.settings.kl_coef > 0
        self.runs_reference = measures_kl or penalises or algorithm.needs_reference

    def learn(
        self,
        samples: list[Sample],
        scores: list[float | None],
        version: int | None = None,
        teacher: Sequence[list[float]] = (),
        failed: Sequence[bool] = (),
    ) -> Metrics:
        """Take one step. `version` is that of the weights that sampled, if not the latest.

        `teacher` has the teacher's log-probs, if the scorer ran it. `failed` samples rank last.
        """
        batch = self._begin_step(samples, scores, version, failed or [False] * len(samples))
        minibatches = self._make_minibatches(batch)
        deferred = self._compute_logprobs(batch, minibatches, list(teacher))
        if not minibatches:  # no sample has a score, and the algorithm's state should not see that
            return self._compute_metrics(batch, [])
        advantages = compute_advantages(self.algorithm, batch.experience)
        updates = [self._update(batch, one, advantages, deferred) for one in minibatches]
        if deferred:
            batch.follow_policy()
        return self._compute_metrics(batch, updates)

    def weights(self, version: int | None = None) -> Weights:
        """The latest weights, or those of up to `max_staleness` steps ago."""
        if version is not None and version != self.step:
            return self.history[version]
        with self.engine.gathered():
            return Weights(self.step, self.policy.export_weights())

    def state(self) -> State:
        scores = [self.shaper.count, self.shaper.mean, self.shaper.squares]
        state = State(self.step, counters={"kl_coef": self.algorithm.kl_coef, "scores": scores})
        self.engine.save(state)
        self.history.save(state)
        state.put_mixed("algorithm", self.algorithm.state_dict())
        return state

    def _restore(self, state: State) -> None:
        self.step = state.step
        if self.settings.kl_target:  # a fixed one follows the settings, which may be forced
            self.algorithm.kl_coef = state.counters["kl_coef"]
        self.algorithm.load_state_dict(state.get_mixed("algorithm"))
        self.shaper.count, self.shaper.mean, self.shaper.squares = state.counters["scores"]
        self.history.restore(state)

    def _begin_step(
        self,
        samples: list[Sample],
        scores: list[float | None],
        version: int | None,
        failed: Sequence[bool],
    ) -> _Batch:
        earlier = self.weights(version) if version not in (None, self.step) else None
        self.history.add(self.weights)
        self.step += 1
        self.engine.begin_step(self.step, samples[0].tokens)
        mask, sampled = response_mask(samples), rollout_logprobs(samples)
        longest_turns = [max(b - a for a, b in sample.response.spans) for sample in samples]
        rooms = [self.policy.limits.room(len(sample.prompt.ids)) for sample in samples]
        shaped = self.shaper(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
            torch.tensor(rooms) - torch.tensor(longest_turns),
        )
        failures, group = torch.tensor(failed), self.config.group_size
        ranked = failures_last(shaped, failures, group)
        logprobs, reference, values, teacher, log_mass = torch.zeros(5, *mask.shape)
        experience = Experience(
            mask, logprobs, reference, values, ranked, group, sampled, teacher, failures
        )
        needed = ~self.algorithm.zero_gradient(experience.clone())
        needed |= self.runs_reference or self.needs_entropy
        return _Batch(samples, experience, needed, earlier, log_mass)

    def _make_minibatches(self, batch: _Batch) -> list[Minibatch]:
        """One for each update. None is empty, because Adam moves on a zero gradient too."""
        settings, size = self.settings, not_auto(self.settings.minibatch_size)
        scored = (~batch.experience.scores.isnan()).tolist()
        needed, failed = batch.needed.tolist(), batch.experience.failed.tolist()
        rows = [
            row
            for row, sample in enumerate(batch.samples)
            if scored[row] or (self.config.distills and not sample.response.failed)
            if sample.response.ended or failed[row] or not settings.mask_truncated
        ]
        random = np.random.default_rng((self.config.seed, Purpose.MINIBATCH, self.step))
        epochs = [random.permutation(rows) for _ in range(not_auto(settings.epochs))]
        count = math.ceil(len(rows) / size)  # of even sizes, or one sample could get a whole update
        parts = [part.tolist() for one in epochs if rows for part in np.array_split(one, count)]
        return [
            Minibatch(
                [row for row in part if needed[row]] or part[:1],
                len(part),
                sum(batch.samples[row].response.length for row in part),
            )
            for part in parts
        ]

    def _compute_logprobs(
        self, batch: _Batch, minibatches: list[Minibatch], teacher: list[list[float]]
    ) -> bool:
        """Fill in the log-probs of the reference, the teacher and the policy, and the values.

        With one update per step, the old log-probs equal that update's forward pass. They are then
        left for `_update` to fill in, and this returns true.
        """
        experience, compute = batch.experience, self.runner.compute_logprobs
        batch.needed[[row for minibatch in minibatches for row in minibatch.rows]] = True
        rows = batch.needed.nonzero()[:, 0].tolist()
        one_update = [len(minibatch.rows) for minibatch in minibatches] == [len(rows)]
        deferred = one_update and not batch.rollout_weights and not self.algorithm.needs_logprobs
        if self.runs_reference:
            experience.reference.copy_(compute(batch.samples, reference=True)[0])
        if self.config.distills:
            experience.teacher.copy_(self.runner.teacher_logprobs(batch.samples, teacher))
        if rows and not deferred:
            found = compute(batch.samples, rows=rows, as_sampled=True)
            experience.logprobs.copy_(found.logprobs)
            experience.values.copy_(found.values)
            batch.log_mass.copy_(found.log_mass)
            batch.follow_policy()
        return deferred

    def _update(
        self, batch: _Batch, minibatch: Minibatch, advantages: Advantages, deferred: bool
    ) -> Metrics | None:
        """One optimiser update. Returns None if it was skipped as not finite."""
        if self.algorithm.kl_coef and not self.runs_reference:
            raise RunError("the algorithm raised kl_coef from 0, so it should set needs_reference")
        means, norm = self.engine.update(
            partial(self._accumulate_gradient, batch, minibatch, advantages, deferred),
            learning_rate(self.config.train, self.step),
            freeze_policy=self.algorithm.freezes_policy(self.step),
        )
        return None if norm is None else {**means, "grad_norm": norm}

    def _accumulate_gradient(
        self, batch: _Batch, minibatch: Minibatch, advantages: Advantages, deferred: bool
    ) -> Metrics:
        """Run this rank's micro-batches forwards and backwards, and return the loss's metrics."""
        samples, experience = batch.samples, batch.experience
        if deferred:  # an update that overflowed is repeated
            experience.logprobs.zero_()
            batch.log_mass.zero_()
        off_policy = batch.rollout_weights is not None or self.config.sampler_rounds_differently
        loss = UpdateLoss(self.algorithm, minibatch, self.policy.limits.response, off_policy)
        for rows, weight in self.runner.sample_batches(minibatch.rows, samples):
            sequences = [samples[row].tokens for row in rows]
            outputs = self.engine.forward(sequences, entropy=self.needs_entropy, as_sampled=True)
            targets = select_targets(experience, advantages, rows, outputs.logprobs.device)
            if deferred:
                targets = with_own_logprobs(targets, outputs)
            if deferred and weight:
                scatter_rows(experience.logprobs, rows, experience.mask, outputs.logprobs)
                if outputs.log_mass is not None:
                    scatter_rows(batch.log_mass, rows, experience.mask, outputs.log_mass)
            self.engine.backward(loss.share(outputs, targets, weight))
        if deferred:
            self.ranks.all_reduce(experience.logprobs)
            if self.policy.top:
                self.ranks.all_reduce(batch.log_mass)
        return self.ranks.sum_metrics(loss.metrics)

    def _compute_metrics(self, batch: _Batch, updates: list[Metrics | None]) -> Metrics:
        """Also adapts the KL coefficient for the next step."""
        experience, sampled = batch.experience, batch.experience.rollout_logprobs
        applied = [update for update in updates if update]
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if applied:
            metrics = {
                name: fmean(update[name] for update in applied if name in update)
                for name in applied[0]
            }
        computed = experience.mask & batch.needed[:, None]
        gap = (experience.logprobs - sampled)[computed].abs().mean().item()
        compared = list(compress(batch.samples, batch.needed.tolist()))
        if batch.rollout_weights:  # compare a few samples under the sampler's weights
            metrics["policy/stale_gap"] = gap
            compared = batch.samples[:: math.ceil(len(batch.samples) / _SAMPLES_CHECKED)]
            with self.engine.using(batch.rollout_weights):
                gap = logprob_gap(self.runner, compared)
        check_vllm_gap(self.runner, compared, gap)
        kl = experience.log_ratio.sum(1).mean().item() if self.runs_reference else math.nan
        metrics |= {
            "kl/mean": kl,
            "kl/coef": self.algorithm.kl_coef,
            "policy/entropy": -sampled[experience.mask].mean().item(),
            "policy/logprob_gap": gap,
            "learning_rate": learning_rate(self.config.train, self.step),
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
            **self.engine.metrics(),
            **hardware.peak_memory(),
        }
        if self.config.distills:
            gaps = experience.logprobs - experience.teacher
            metrics["teacher_kl"] = gaps[experience.mask].mean().item()
        if math.isfinite(kl):
            self.algorithm.adapt_kl_coef(kl, len(batch.samples))
        return metrics
