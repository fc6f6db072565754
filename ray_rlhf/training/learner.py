"""The learner: scored samples in, new weights and metrics out."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ray_rlhf import algorithms, hardware
from ray_rlhf.algorithms.base import Experience, Targets
from ray_rlhf.algorithms.scores import ScoreShaper
from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.data.stream import Purpose
from ray_rlhf.errors import RunError
from ray_rlhf.models.batching import length_mask, pack
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Metrics, Sample, Weights
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.schedule import learning_rate

_SKIPS_BEFORE_GIVING_UP = 10


class Learner:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.policy = Policy(config, learning=True)
        self.engine = Engine(self.policy, config)
        self.algorithm = algorithms.build(config.algorithm)
        self.shape_scores = ScoreShaper(config.algorithm)
        self.step = 0
        self._skips_in_a_row = 0

    def weights(self) -> Weights:
        return Weights(self.step, self.policy.export_weights())

    def kl(self, samples: list[Sample]) -> float:
        """From the reference: summed over a response, and averaged over the samples."""
        gap = self._read(samples)[0] - self._read(samples, reference=True)[0]
        return gap.sum(1).mean().item()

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
        settings, size = self.config.algorithm, chosen(self.config.algorithm.minibatch_size)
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
        reference, zeros = self._read(samples, reference=True)
        logprobs, values = self._read(samples) if read_policy else (zeros.clone(), zeros)
        shaped = self.shape_scores(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
        )
        return Experience(
            _mask(samples), logprobs, reference, values, shaped, self.config.group_size
        )

    def _update(
        self, samples: list[Sample], rows: list[int], targets: Targets, mask: Tensor, first: bool
    ) -> Metrics | None:
        """One optimiser update; None if it was skipped. `first` fills in `targets.logprobs`."""
        tokens = int(mask[rows].sum())
        sums: defaultdict[str, float] = defaultdict(float)
        for part in self._micro_batches(samples, rows):
            logprobs, values = self.engine.forward([samples[row] for row in part])
            fixed = targets.select(part, mask, logprobs.device)
            if first:
                fixed = replace(fixed, logprobs=logprobs.detach())
                _place(targets.logprobs, part, mask, logprobs)
            loss = self.algorithm.loss(logprobs, values, fixed)
            self.engine.backward(loss.total.sum() / tokens)
            for name, per_token in ({"loss": loss.total} | loss.metrics).items():
                sums[name] += per_token.detach().sum().item() / tokens

        rate = learning_rate(self.config.train, self.step)
        held = self.algorithm.holds_policy(self.step)
        norm = self.engine.step({"policy": 0.0 if held else rate, "critic": rate})
        self._skips_in_a_row = self._skips_in_a_row + 1 if norm is None else 0
        if self._skips_in_a_row == _SKIPS_BEFORE_GIVING_UP:
            raise RunError(
                f"{self._skips_in_a_row} updates in a row had a loss or gradient that was not "
                "finite; check the size of the rewards, or lower train.learning_rate"
            )
        return None if norm is None else {**sums, "grad_norm": norm}

    @torch.no_grad()
    def _read(self, samples: list[Sample], reference: bool = False) -> tuple[Tensor, Tensor]:
        """Log-probs and values, each [samples, length]."""
        mask = _mask(samples)
        logprobs, values = torch.zeros(mask.shape), torch.zeros(mask.shape)
        for part in self._micro_batches(samples, range(len(samples))):
            outputs = self.policy.forward([samples[row] for row in part], reference=reference)
            _place(logprobs, part, mask, outputs.logprobs)
            _place(values, part, mask, outputs.values)
        return logprobs, values

    def _micro_batches(self, samples: list[Sample], rows: Iterable[int]) -> list[list[int]]:
        lengths = [len(sample.prompt.ids) + len(sample.response.ids) for sample in samples]
        return pack(rows, lengths, chosen(self.config.learner.micro_batch_tokens))


def _mask(samples: list[Sample]) -> Tensor:
    return length_mask([len(sample.response.ids) for sample in samples])


def _place(table: Tensor, rows: list[int], mask: Tensor, tokens: Tensor) -> None:
    """Write the per-token values of some rows into a [samples, length] table."""
    table[rows] = table[rows].masked_scatter(mask[rows], tokens.detach().cpu())
