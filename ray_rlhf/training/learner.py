"""The learner of the online algorithms."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_rlhf import algorithms, hardware
from ray_rlhf.algorithms.base import Algorithm, Experience, Targets
from ray_rlhf.algorithms.scores import ScoreShaper
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.data.shuffling import Purpose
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
from ray_rlhf.training.state import State
from ray_rlhf.training.weight_history import WeightHistory

_SAMPLES_CHECKED = 4  # for `policy/logprob_gap` on an off-policy step


@dataclass(frozen=True)
class _Batch:
    """One step's samples."""

    samples: list[Sample]
    experience: Experience  # its log-probs and values start as zeros, and are filled in later
    needed: Tensor  # [samples]: true if the policy must run on the sample
    rollout_weights: Weights | None  # the weights that sampled it, if not the latest


class _Minibatch(NamedTuple):
    rows: list[int]  # without those whose gradient is known to be zero
    tokens: int  # of all its responses; the loss is the mean over these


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
        self.runs_reference = measures_kl or config.algorithm.kl_coef > 0
        self.policy = Policy(config, learning=True)
        self.engine = Engine(self.policy, config, ranks, start)
        self.runner = ModelRunner(self.policy, self.engine.forward, ranks)
        self.algorithm = algorithms.build(config.algorithm)
        self.shaper = ScoreShaper(config.algorithm)
        self.history = WeightHistory(config.rollout.max_staleness)
        self.step = 0
        if start:
            self._restore(start)

    def learn(
        self, samples: list[Sample], scores: list[float | None], version: int | None = None
    ) -> Metrics:
        """Take one step. `version` is that of the weights that sampled, if not the latest."""
        batch = self._begin_step(samples, scores, version)
        minibatches = self._make_minibatches(batch)
        deferred = self._compute_logprobs(batch, minibatches)
        targets = compute_advantages(self.algorithm, batch.experience)
        updates = [self._update(batch, one, targets, deferred) for one in minibatches]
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
        return state

    def _restore(self, state: State) -> None:
        self.step, self.algorithm.kl_coef = state.step, state.counters["kl_coef"]
        self.shaper.count, self.shaper.mean, self.shaper.squares = state.counters["scores"]
        self.history.restore(state)

    def _begin_step(
        self, samples: list[Sample], scores: list[float | None], version: int | None
    ) -> _Batch:
        earlier = self.weights(version) if version not in (None, self.step) else None
        self.history.add(self.weights)
        self.step += 1
        self.engine.begin_step(self.step, samples[0].tokens)
        shaped = self.shaper(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
        )
        mask, sampled = response_mask(samples), rollout_logprobs(samples) if earlier else None
        logprobs, reference, values = torch.zeros(3, *mask.shape)
        group_size = self.config.group_size
        experience = Experience(mask, logprobs, reference, values, shaped, group_size, sampled)
        needed = ~self.algorithm.zero_gradient(experience) | self.runs_reference
        return _Batch(samples, experience, needed, earlier)

    def _make_minibatches(self, batch: _Batch) -> list[_Minibatch]:
        """One for each update. None is empty, because Adam moves on a zero gradient too."""
        settings, size = self.settings, not_auto(self.settings.minibatch_size)
        scored, needed = (~batch.experience.scores.isnan()).tolist(), batch.needed.tolist()
        rows = [
            row
            for row, sample in enumerate(batch.samples)
            if scored[row] and (sample.response.ended or not settings.mask_truncated)
        ]
        random = np.random.default_rng((self.config.seed, Purpose.MINIBATCH, self.step))
        epochs = [random.permutation(rows).tolist() for _ in range(not_auto(settings.epochs))]
        parts = [epoch[at : at + size] for epoch in epochs for at in range(0, len(rows), size)]
        return [
            _Minibatch(
                [row for row in part if needed[row]] or part[:1],
                sum(len(batch.samples[row].response.ids) for row in part),
            )
            for part in parts
        ]

    def _compute_logprobs(self, batch: _Batch, minibatches: list[_Minibatch]) -> bool:
        """Fill in the reference's log-probs, and the policy's log-probs and values.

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
        if rows and not deferred:
            logprobs, values = compute(batch.samples, rows=rows)
            experience.logprobs.copy_(logprobs)
            experience.values.copy_(values)
        return deferred

    def _update(
        self, batch: _Batch, minibatch: _Minibatch, targets: Targets, deferred: bool
    ) -> Metrics | None:
        """One optimiser update. Returns None if it was skipped as not finite."""
        samples, experience = batch.samples, batch.experience
        sums: defaultdict[str, float] = defaultdict(float)
        for rows, weight in self.runner.sample_batches(minibatch.rows, samples):
            logprobs, values, _ = self.engine.forward([samples[row].tokens for row in rows])
            selected = targets.select(rows, experience.mask, logprobs.device)
            if deferred:
                selected = replace(selected, old_logprobs=logprobs.detach())
                if weight:
                    scatter_rows(experience.logprobs, rows, experience.mask, logprobs)
            loss = self.algorithm.loss(logprobs, values, selected)
            self.engine.backward(loss.total.sum() * weight / minibatch.tokens)
            for name, value in loss.sums().items():
                sums[name] += value * weight / minibatch.tokens
        if deferred:
            self.ranks.all_reduce(experience.logprobs)
        means = self.ranks.sum_metrics(sums)
        rate = learning_rate(self.config.train, self.step)
        norm = self.engine.step(rate, freeze_policy=self.algorithm.freezes_policy(self.step))
        return None if norm is None else {**means, "grad_norm": norm}

    def _compute_metrics(self, batch: _Batch, updates: list[Metrics | None]) -> Metrics:
        """Also adapts the KL coefficient for the next step."""
        experience, sampled = batch.experience, rollout_logprobs(batch.samples)
        applied = [update for update in updates if update]
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if applied:
            metrics = {name: fmean(update[name] for update in applied) for name in applied[0]}
        computed = experience.mask & batch.needed[:, None]
        gap = (experience.logprobs - sampled)[computed].abs().mean().item()
        if batch.rollout_weights:
            metrics["policy/stale_gap"] = gap
            gap = self._logprob_gap(batch.rollout_weights, batch.samples)
        kl = experience.log_ratio.sum(1).mean().item() if self.runs_reference else math.nan
        metrics |= {
            "kl/mean": kl,
            "kl/coef": self.algorithm.kl_coef,
            "policy/entropy": -sampled[experience.mask].mean().item(),
            "policy/logprob_gap": gap,
            "learning_rate": learning_rate(self.config.train, self.step),
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
            **hardware.peak_memory(),
        }
        if math.isfinite(kl):
            self.algorithm.adapt_kl_coef(kl, len(batch.samples))
        return metrics

    def _logprob_gap(self, weights: Weights, samples: list[Sample]) -> float:
        """How far the learner is from the sampler on a few samples, under the sampler's weights."""
        some = samples[:: math.ceil(len(samples) / _SAMPLES_CHECKED)]
        with self.engine.using(weights):
            gaps = self.runner.compute_logprobs(some)[0] - rollout_logprobs(some)
        return gaps[response_mask(some)].abs().mean().item()


def compute_advantages(algorithm: Algorithm, experience: Experience) -> Targets:
    """The algorithm's advantages, with a truncated importance weight if they are off-policy."""
    advantages, returns = algorithm.advantages(experience)
    if experience.rollout_logprobs is not None:
        ratio = (experience.logprobs - experience.rollout_logprobs).exp()
        advantages = advantages * ratio.clamp(max=algorithm.settings.importance_clip)
    return Targets(
        advantages.float(),
        returns.float(),
        experience.logprobs,
        experience.reference,
        experience.values,
    )
