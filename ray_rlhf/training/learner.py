"""The learner of the online methods: scored samples in, new weights and metrics out."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import safetensors.torch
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
from ray_rlhf.training.ranks import ALONE, Ranks
from ray_rlhf.training.reading import Reader, place, response_mask, sampled_logprobs
from ray_rlhf.training.schedule import learning_rate
from ray_rlhf.training.state import State

_SAMPLES_CHECKED = 4  # of a stale step, under the weights that drew them


class _Minibatch(NamedTuple):
    rows: list[int]  # without those whose gradient is known to be zero
    tokens: int  # of all its responses; the loss is the mean over these


class Learner:
    def __init__(
        self,
        config: Config,
        ranks: Ranks = ALONE,
        start: State | None = None,
        measures_kl: bool = False,
    ) -> None:
        """With `measures_kl`, the reference runs even where there is no KL penalty."""
        assert isinstance(config.algorithm, OnlineSettings)
        self.config, self.settings = config, config.algorithm
        self.runs_reference = measures_kl or config.algorithm.kl_coef > 0
        self.policy = Policy(config, learning=True)
        self.engine = Engine(self.policy, config, ranks, start)
        self.reader = Reader(self.policy, self.engine.forward, ranks)
        self.algorithm = algorithms.build(config.algorithm)
        self.shape_scores = ScoreShaper(config.algorithm)
        self.step = 0
        self.lagging: dict[int, bytes] = {}  # the earlier weights that later steps sample from
        if start:
            self._restore(start)

    def weights(self, version: int | None = None) -> Weights:
        """The latest, or those of up to `max_staleness` steps ago."""
        if version is not None and version != self.step:
            return Weights(version, self.lagging[version])
        with self.engine.gathered():
            return Weights(self.step, self.policy.export_weights())

    def state(self) -> State:
        shaper = self.shape_scores
        scores = [shaper.count, shaper.mean, shaper.squares]
        state = State(self.step, counters={"kl_coef": self.algorithm.kl_coef, "scores": scores})
        self.engine.save(state)
        for version, payload in self.lagging.items():
            state.put(f"lagging/{version}", safetensors.torch.load(payload))
        return state

    def _restore(self, state: State) -> None:
        self.step, self.algorithm.kl_coef = state.step, state.counters["kl_coef"]
        shaper = self.shape_scores
        shaper.count, shaper.mean, shaper.squares = state.counters["scores"]
        for version in range(max(self.step - self.config.rollout.max_staleness, 0), self.step):
            self.lagging[version] = safetensors.torch.save(state.get(f"lagging/{version}"))

    def learn(
        self, samples: list[Sample], scores: list[float | None], version: int | None = None
    ) -> Metrics:
        """`version` is that of the weights that drew the samples, if not the latest."""
        stale = self.weights(version) if version not in (None, self.step) else None
        if lag := self.config.rollout.max_staleness:
            self.lagging[self.step] = self.weights().payload
            self.lagging.pop(self.step - lag, None)
        self.step += 1
        self.engine.begin(self.step, samples[0].tokens)
        experience = self._experience(samples, scores)
        mask, sampled = experience.mask, sampled_logprobs(samples)
        needed = ~self.algorithm.zero_gradient(experience) | self.runs_reference
        minibatches = self._minibatches(samples, scores, needed.tolist())
        needed[[row for minibatch in minibatches for row in minibatch.rows]] = True
        read = needed.nonzero()[:, 0].tolist()

        # With one update per step, the old log-probs are those of that update's forward pass.
        whole = [len(minibatch.rows) for minibatch in minibatches] == [len(read)]
        on_the_way = whole and not stale and not self.algorithm.needs_logprobs
        if self.runs_reference:
            experience = replace(experience, reference=self.reader.read(samples, True)[0])
        if read and not on_the_way:
            logprobs, values = self.reader.read(samples, rows=read)
            experience = replace(experience, logprobs=logprobs, values=values)
        targets = self.algorithm.targets(replace(experience, stale=sampled if stale else None))

        updates = [self._update(samples, one, targets, mask, on_the_way) for one in minibatches]
        applied = [update for update in updates if update]
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if applied:
            metrics = {name: fmean(update[name] for update in applied) for name in applied[0]}

        gap = (experience.logprobs - sampled)[mask & needed[:, None]].abs().mean().item()
        if stale:
            metrics["policy/stale_gap"], gap = gap, self._gap_under(stale, samples)
        kl = experience.log_ratio.sum(1).mean().item() if self.runs_reference else math.nan
        metrics |= {
            "kl/mean": kl,
            "kl/coef": self.algorithm.kl_coef,
            "policy/entropy": -sampled[mask].mean().item(),
            "policy/logprob_gap": gap,
            "learning_rate": learning_rate(self.config.train, self.step),
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
            **hardware.peak_memory(),
        }
        if math.isfinite(kl):
            self.algorithm.adapt_kl_coef(kl, len(samples))
        return metrics

    def _gap_under(self, weights: Weights, samples: list[Sample]) -> float:
        some = samples[:: math.ceil(len(samples) / _SAMPLES_CHECKED)]
        with self.engine.under(weights):
            gaps = self.reader.read(some)[0] - sampled_logprobs(some)
        return gaps[response_mask(some)].abs().mean().item()

    def _minibatches(
        self, samples: list[Sample], scores: list[float | None], needed: list[bool]
    ) -> list[_Minibatch]:
        """One for each update. It keeps one row at least, as Adam moves on a zero gradient too."""
        settings, size = self.settings, chosen(self.settings.minibatch_size)
        rows = [
            row
            for row, (sample, score) in enumerate(zip(samples, scores, strict=True))
            if score is not None and (sample.response.ended or not settings.mask_truncated)
        ]
        random = np.random.default_rng((self.config.seed, Purpose.MINIBATCH, self.step))
        orders = [random.permutation(rows).tolist() for _ in range(chosen(settings.epochs))]
        parts = [order[at : at + size] for order in orders for at in range(0, len(rows), size)]
        return [
            _Minibatch(
                [row for row in part if needed[row]] or part[:1],
                sum(len(samples[row].response.ids) for row in part),
            )
            for part in parts
        ]

    def _experience(self, samples: list[Sample], scores: list[float | None]) -> Experience:
        """With the shaped scores, and zeros for all that a model must compute."""
        shaped = self.shape_scores(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
        )
        mask = response_mask(samples)
        logprobs, reference, values = torch.zeros(3, *mask.shape)
        return Experience(mask, logprobs, reference, values, shaped, self.config.group_size)

    def _update(
        self,
        samples: list[Sample],
        minibatch: _Minibatch,
        targets: Targets,
        mask: Tensor,
        first: bool,
    ) -> Metrics | None:
        """One optimiser update; None if it was skipped. `first` fills in `targets.logprobs`."""
        rows, tokens = minibatch
        sums: defaultdict[str, float] = defaultdict(float)
        for part, counts in self.reader.sample_batches(rows, samples):
            logprobs, values, _ = self.engine.forward([samples[row].tokens for row in part])
            fixed = targets.select(part, mask, logprobs.device)
            if first:
                fixed = replace(fixed, logprobs=logprobs.detach())
            if first and counts:
                place(targets.logprobs, part, mask, logprobs)
            loss = self.algorithm.loss(logprobs, values, fixed)
            self.engine.backward(loss.total.sum() * counts / tokens)
            for name, value in loss.sums().items():
                sums[name] += value * counts / tokens
        ranks = self.reader.ranks
        if first:
            ranks.fill_in(targets.logprobs)
        means = ranks.totals(sums)

        rate = learning_rate(self.config.train, self.step)
        norm = self.engine.step(rate, hold_policy=self.algorithm.holds_policy(self.step))
        return None if norm is None else {**means, "grad_norm": norm}
