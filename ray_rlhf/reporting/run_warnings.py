"""Warnings that an online run is going wrong. docs/watching.md has the rules."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import Metrics

_WINDOW = 5  # steps
_COMPARED = 32  # an evaluation is compared with so many recent ones, and as many older ones


class RunWarning(NamedTuple):
    step: int
    text: str
    kind: str  # the same for all warnings of one rule, whatever their figures


class WarningMonitor:
    """Each step's metrics go in, and new warnings come out. Each is given only once.

    A missing metric counts as NaN, which triggers no warning.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.step = config, -1
        self.first: list[Metrics] = []
        self.latest: deque[Metrics] = deque(maxlen=_WINDOW)
        self.evaluations: deque[Metrics] = deque(maxlen=_COMPARED)  # the latest
        self.spread: list[Metrics] = []  # every `stride`-th of all the evaluations
        self.stride, self.evaluation_count = 1, 0
        self.evaluated = False  # at the latest step
        rules = self._kl, self._gamed, self._entropy, self._gap, self._equal_groups, self._cut_off
        self.rules = list(rules) if config.online else []

    def check(self, step: int, metrics: Metrics) -> list[RunWarning]:
        """A step may come again after a restart, or with the evaluation that it lacked."""
        evaluated = "eval/length" in metrics or "eval/reward" in metrics
        if (step, evaluated) <= (self.step, self.evaluated):
            return []
        if step and step > self.step:
            self.first = [*self.first, metrics][:_WINDOW]
            self.latest.append(metrics)
        self.step, self.evaluated = step, evaluated
        if self.evaluated:
            self._keep_evaluation(metrics)
        raised = {rule: text for rule in self.rules if step and (text := rule())}
        self.rules = [rule for rule in self.rules if rule not in raised]
        return [RunWarning(step, text, rule.__name__) for rule, text in raised.items()]

    def _keep_evaluation(self, metrics: Metrics) -> None:
        self.evaluations.append(metrics)
        if self.evaluation_count % self.stride == 0:
            self.spread.append(metrics)
        if len(self.spread) > _COMPARED:
            self.spread, self.stride = self.spread[::2], 2 * self.stride
        self.evaluation_count += 1

    def _kl(self) -> str | None:
        assert isinstance(self.config.algorithm, OnlineSettings)
        kl, target = self._now("kl/mean"), self.config.algorithm.kl_target or 0
        if math.isnan(kl) and self.evaluated:  # with no penalty, only evaluations measure it
            kl = self.evaluations[-1].get("eval/kl", math.nan)
        if kl > max(15, self._now("response/length") / 4, 2 * target):
            return (
                f"KL is running away, at {kl:.0f} for a response. Raise algorithm.kl_coef, or "
                "lower train.learning_rate"
            )
        return None

    def _gamed(self) -> str | None:
        judges = [reward for reward in self.config.rewards if reward.eval_only and self.evaluated]
        for judge in judges:
            now, name = self.evaluations[-1], f"eval/{judge.id}"
            for then in (*self.spread, *self.evaluations):
                fall = _lead(then, now, name, f"{name}_stderr") * math.copysign(1, judge.weight)
                if fall > 3 and _lead(now, then, "eval/reward", "eval/stderr") > 2:
                    return (
                        f"The training reward is rising while '{judge.id}' went from "
                        f"{then[name]:.3g} to {now[name]:.3g}, so the policy may be gaming it. "
                        "Raise algorithm.kl_coef, or fix the rewards"
                    )
        return None

    def _entropy(self) -> str | None:
        then, now = _mean(self.first[:1], "policy/entropy"), self._now("policy/entropy")
        if now < then / 4:
            return (
                f"Entropy is collapsing, from {then:.2f} to {now:.2f} for a token. Raise "
                "algorithm.kl_coef, or lower train.learning_rate"
            )
        return None

    def _gap(self) -> str | None:
        rounds = self.config.model.dtype != "float32"
        if (gap := self._now("policy/logprob_gap")) > (0.1 if rounds else 0.01):
            advice = "Set model.dtype=float32" if rounds else "Run ray-rlhf doctor"
            if self.config.rollout.engine == "vllm":
                advice = "Check that vLLM's server has the same weights and dtype"
            return f"Sampler and learner disagree by {gap:.2g} in a token's log-prob. {advice}"
        return None

    def _equal_groups(self) -> str | None:
        gain = self._now("reward/mean") - _mean(self.first, "reward/mean")
        error = self._now("reward/std") / math.sqrt(_WINDOW * self.config.prompts_per_step)
        apart = not any(line is self.latest[0] for line in self.first)
        if (
            apart
            and not self.config.distills
            and (share := self._now("groups/equal")) > 0.5
            and gain <= error
        ):
            return (
                f"{share:.0%} of the groups have equal rewards and so give no gradient, and the "
                "reward has not improved. Raise rollout.samples_per_prompt, or give partial credit"
            )
        return None

    def _cut_off(self) -> str | None:
        then, now = 1 - _mean(self.first[:1], "response/ended"), 1 - self._now("response/ended")
        if now > 0.5 and (self._now("prompt/answered") > 0.5 or now > then + 0.25):
            limits = "env.max_turns, env.max_tokens, " if self.config.env else ""
            return (
                f"{now:.0%} of the responses are cut off. Raise {limits}rollout.max_new_tokens or "
                "algorithm.missing_eos_penalty"
            )
        return None

    def _now(self, name: str) -> float:
        return _mean(self.latest, name)


def _mean(lines: Iterable[Metrics], name: str) -> float:
    return fmean(line.get(name, math.nan) for line in lines)


def _lead(one: Metrics, other: Metrics, name: str, error: str) -> float:
    """How far `one` is above `other`, in standard errors of the difference."""
    spread = math.hypot(one.get(error, math.nan), other.get(error, math.nan))
    return (one.get(name, math.nan) - other.get(name, math.nan)) / max(spread, 1e-9)
