"""The learner of the online methods: scored samples in, new weights and metrics out."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ray_rlhf import algorithms, hardware
from ray_rlhf.algorithms.base import Experience, Targets
from ray_rlhf.algorithms.scores import ScoreShaper
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.data.stream import Purpose
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Metrics, Sample, Weights
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.reading import micro_batches, place, read, response_mask
from ray_rlhf.training.schedule import learning_rate


class Learner:
    def __init__(self, config: Config) -> None:
        assert isinstance(config.algorithm, OnlineSettings)
        self.config, self.settings = config, config.algorithm
        self.policy = Policy(config, learning=True)
        self.engine = Engine(self.policy, config)
        self.algorithm = algorithms.build(config.algorithm)
        self.shape_scores = ScoreShaper(config.algorithm)
        self.step = 0

    def weights(self) -> Weights:
        return Weights(self.step, self.policy.export_weights())

    def learn(self, samples: list[Sample], scores: list[float | None]) -> Metrics:
        self.step += 1
        minibatches = self._minibatches(samples, scores)
        # One update on every sample meets the old log-probs on its way, so they need no pass.
        on_the_way = not self.algorithm.needs_logprobs and [*map(len, minibatches)] == [
            len(samples)
        ]
        experience = self._experience(samples, scores, read_policy=not on_the_way)
        targets, mask = self.algorithm.targets(experience), experience.mask

        updates = [self._update(samples, rows, targets, mask, on_the_way) for rows in minibatches]
        applied = [update for update in updates if update]
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if applied:
            metrics = {name: fmean(update[name] for update in applied) for name in applied[0]}

        sampled = torch.tensor([value for sample in samples for value in sample.response.logprobs])
        metrics |= {
            "kl/mean": experience.log_ratio.sum(1).mean().item(),
            "kl/coef": self.algorithm.kl_coef,
            "policy/entropy": -sampled.mean().item(),
            "policy/logprob_gap": (experience.logprobs[mask] - sampled).abs().mean().item(),
            "learning_rate": learning_rate(self.config.train, self.step),
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
            **hardware.peak_memory(),
        }
        if math.isfinite(metrics["kl/mean"]):
            self.algorithm.adapt_kl_coef(metrics["kl/mean"], len(samples))
        return metrics

    def _minibatches(self, samples: list[Sample], scores: list[float | None]) -> list[list[int]]:
        """The rows of each of this step's updates."""
        settings, size = self.settings, chosen(self.settings.minibatch_size)
        rows = [
            row
            for row, (sample, score) in enumerate(zip(samples, scores, strict=True))
            if score is not None and (sample.response.ended or not settings.mask_truncated)
        ]
        random = np.random.default_rng((self.config.seed, Purpose.MINIBATCH, self.step))
        orders = [random.permutation(rows).tolist() for _ in range(chosen(settings.epochs))]
        return [order[at : at + size] for order in orders for at in range(0, len(rows), size)]

    def _experience(
        self, samples: list[Sample], scores: list[float | None], read_policy: bool
    ) -> Experience:
        reference, zeros = read(self.policy, samples, reference=True)
        logprobs, values = read(self.policy, samples) if read_policy else (zeros.clone(), zeros)
        shaped = self.shape_scores(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
        )
        return Experience(
            response_mask(samples), logprobs, reference, values, shaped, self.config.group_size
        )

    def _update(
        self, samples: list[Sample], rows: list[int], targets: Targets, mask: Tensor, first: bool
    ) -> Metrics | None:
        """One optimiser update; None if it was skipped. `first` fills in `targets.logprobs`."""
        tokens = int(mask[rows].sum())
        sums: defaultdict[str, float] = defaultdict(float)
        for part in micro_batches(self.config, samples, rows):
            logprobs, values, _ = self.engine.forward([samples[row].tokens for row in part])
            fixed = targets.select(part, mask, logprobs.device)
            if first:
                fixed = replace(fixed, logprobs=logprobs.detach())
                place(targets.logprobs, part, mask, logprobs)
            loss = self.algorithm.loss(logprobs, values, fixed)
            self.engine.backward(loss.total.sum() / tokens)
            for name, value in loss.sums().items():
                sums[name] += value / tokens

        rate = learning_rate(self.config.train, self.step)
        norm = self.engine.step(rate, hold_policy=self.algorithm.holds_policy(self.step))
        return None if norm is None else {**sums, "grad_norm": norm}
