"""The learner: a model, its optimiser and an algorithm, online or offline."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ray_rlhf import algorithms
from ray_rlhf.algorithms.base import Algorithm, Experience
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.algorithms.scores import ScoreShaper, failures_last
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.specs import LearnerSpec
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Metrics, Sample, Tokens, TrainingExample, Weights
from ray_rlhf.models.classifier import RewardModel
from ray_rlhf.models.policy import Policy
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.lr_schedule import learning_rate
from ray_rlhf.training.model_runner import ModelRunner, response_mask, rollout_logprobs
from ray_rlhf.training.offline_loss import Training, mean_loss
from ray_rlhf.training.online_step import OnlineStep
from ray_rlhf.training.state import State
from ray_rlhf.training.token_loss import compute_advantages
from ray_rlhf.training.weight_history import WeightHistory


class Learner:
    """Scored samples or training examples go in, and the step's metrics come out.

    `weights` exports the new policy. Every rank must make the same calls.
    """

    algorithm: Algorithm | OfflineAlgorithm

    def __init__(
        self, spec: LearnerSpec, ranks: Ranks = SINGLE_RANK, start: State | None = None
    ) -> None:
        self.spec, self.ranks, self.step = spec, ranks, 0
        if isinstance(settings := spec.algorithm, OnlineSettings):
            # First, so that an error in a user's class comes before the model loads.
            self.algorithm, self.shaper = algorithms.build(settings), ScoreShaper(settings)
        kind = RewardModel if spec.model.parts.score_head else Policy
        self.model = kind(spec.model, learning=True)
        if self.model.q_heads:
            self.model.q_heads.reward_moments.copy_(torch.tensor(spec.reward_moments))
        self.engine = Engine(self.model, spec.optimizer, ranks, start)
        self.runner = ModelRunner(self.model, self.engine.forward, ranks)
        if not spec.online:
            self.algorithm = algorithms.build_offline(settings, self.model, self.engine.forward)
        self.history = WeightHistory(spec.online.max_staleness if spec.online else 0)
        if start:
            self._restore(start)
        self.runs_reference = self._needs_reference()

    @property
    def policy(self) -> Policy:
        if not isinstance(self.model, Policy):
            raise InputError("a reward model gives scores, and is no policy")
        return self.model

    @property
    def learning_rate(self) -> float:
        """That of the step that has begun."""
        return learning_rate(self.spec.optimizer.schedule, self.step)

    def begin_step(self, example_tokens: Tokens) -> None:
        """What every step does first. `example_tokens` is any one of the step's sequences."""
        self.history.add(self.weights)
        self.step += 1
        self.engine.begin_step(self.step, example_tokens)

    def learn(
        self,
        samples: list[Sample],
        scores: list[float | None],
        version: int | None = None,
        teacher: Sequence[list[float]] = (),
        failed: Sequence[bool] = (),
        group_size: int | None = None,
    ) -> Metrics:
        """Take one online step. `version` is that of the weights that sampled, if not the latest.

        `teacher` has the teacher's log-probs, if the scorer ran it. `failed` samples rank last.
        Each `group_size` consecutive samples share a prompt; the default is the run's.
        """
        step = self._begin_online_step(samples, scores, version, failed, group_size)
        minibatches = step.make_minibatches()
        deferred = step.compute_logprobs(minibatches, list(teacher))
        if not minibatches:  # no sample has a score, and the algorithm's state should not see that
            return step.compute_metrics([])
        advantages = compute_advantages(step.algorithm, step.experience)
        updates = [step.update(minibatch, advantages, deferred) for minibatch in minibatches]
        if deferred:
            step.follow_policy()
        return step.compute_metrics(updates)

    def learn_examples(self, examples: list[TrainingExample]) -> Metrics:
        """Take one offline step, which is one optimiser update."""
        algorithm = self.algorithm
        if not isinstance(algorithm, OfflineAlgorithm):
            raise InputError(f"{self.spec.algorithm.name} learns from scored samples, not examples")
        if not examples:
            raise InputError("a step needs at least one example")
        self.begin_step(examples[0].sequences[0])
        training = Training(self.step, self.engine.backward)
        accumulate = partial(mean_loss, algorithm, self.runner, examples, training)
        metrics, norm = self.engine.update(accumulate, self.learning_rate)
        if norm is not None and self.model.q_heads:
            with self.engine.gathered():
                algorithm.after_update(self.step)
        return metrics | {
            "grad_norm": math.nan if norm is None else norm,
            "learning_rate": self.learning_rate,
            "updates/skipped": int(norm is None),
            "tokens": sum(
                len(sequence.ids) for example in examples for sequence in example.sequences
            ),
            **self.engine.metrics(),
            **hardware.peak_memory(),
        }

    def weights(self, version: int | None = None) -> Weights:
        """The latest weights, or those of up to `max_staleness` steps ago."""
        if version is None or version == self.step:
            with self.engine.gathered():
                return Weights(self.step, self.policy.export_weights())
        if not (earlier := self.history.get(version)):
            raise InputError(f"the weights of step {version} are not kept at step {self.step}")
        return earlier

    def state(self) -> State:
        state, algorithm = State(self.step), self.algorithm
        if isinstance(algorithm, Algorithm):
            scores = [self.shaper.count, self.shaper.mean, self.shaper.squares]
            state.counters |= {"kl_coef": algorithm.kl_coef, "scores": scores}
        self.engine.save(state)
        self.history.save(state)
        if self.model.added_rows:
            state.counters["tokens"] = self.model.added_rows.ids.tolist()
        state.put_mixed(algorithm.state_name, algorithm.state_dict())
        return state

    def _restore(self, state: State) -> None:
        self.step, algorithm = state.step, self.algorithm
        if isinstance(algorithm, Algorithm):
            if algorithm.settings.kl_target:  # a fixed one follows the settings, even forced ones
                algorithm.kl_coef = state.counters["kl_coef"]
            self.shaper.count, self.shaper.mean, self.shaper.squares = state.counters["scores"]
        algorithm.load_state_dict(state.get_mixed(algorithm.state_name))
        self.history.restore(state)

    def _needs_reference(self) -> bool:
        """Whether the reference model runs at each online step."""
        algorithm, online = self.algorithm, self.spec.online
        if not (online and isinstance(algorithm, Algorithm)):
            return False
        penalises = algorithm.kl_coef > 0 or algorithm.settings.kl_coef > 0
        return online.measures_kl or penalises or algorithm.needs_reference

    def _begin_online_step(
        self,
        samples: list[Sample],
        scores: list[float | None],
        version: int | None,
        failed: Sequence[bool],
        group_size: int | None,
    ) -> OnlineStep:
        """Bad input is refused before anything has changed."""
        algorithm, online = self.algorithm, self.spec.online
        if not (online and isinstance(algorithm, Algorithm)):
            raise InputError(f"{self.spec.algorithm.name} learns from examples, not scored samples")
        version = self.step if version is None else version
        if not 0 <= version <= self.step:
            raise InputError(f"no weights of version {version} exist at step {self.step}")
        group_size = online.group_size if group_size is None else group_size
        failed = failed or [False] * len(samples)
        _check_counts(len(samples), len(scores), len(failed), group_size)
        stale, earlier = version < self.step, self.history.get(version)
        self.begin_step(samples[0].tokens)
        return OnlineStep(
            spec=online,
            algorithm=algorithm,
            engine=self.engine,
            runner=self.runner,
            runs_reference=self.runs_reference,
            number=self.step,
            rate=self.learning_rate,
            samples=samples,
            experience=self._experience(samples, scores, failed, group_size),
            stale=stale,
            rollout_weights=earlier,
        )

    def _experience(
        self, samples: list[Sample], scores: list[float | None], failed: Sequence[bool], group: int
    ) -> Experience:
        """With the scores shaped, and with zeros for all that the model has yet to compute."""
        mask, sampled = response_mask(samples), rollout_logprobs(samples)
        longest_turns = [max(sample.response.turn_lengths) for sample in samples]
        rooms = [self.policy.limits.room(len(sample.prompt.ids)) for sample in samples]
        shaped = self.shaper(
            torch.from_numpy(np.array(scores, dtype=float)),  # None becomes NaN
            torch.tensor([sample.response.ended for sample in samples]),
            torch.tensor(rooms) - torch.tensor(longest_turns),
        )
        failures = torch.tensor(failed)
        ranked = failures_last(shaped, failures, group)
        logprobs, reference, values, teacher = torch.zeros(4, *mask.shape)
        return Experience(
            mask, logprobs, reference, values, ranked, group, sampled, teacher, failures
        )


def _check_counts(samples: int, scores: int, failed: int, group_size: int) -> None:
    if not samples:
        raise InputError("a step needs at least one sample")
    for count, what in ((scores, "scores"), (failed, "flags of failure")):
        if count != samples:
            raise InputError(f"there are {samples} samples, but {count} {what}")
    if group_size < 1 or samples % group_size:
        raise InputError(f"{samples} samples do not make whole groups of {group_size}")
