"""The learner of the offline algorithms."""

import math
from functools import partial

import torch

from ray_rlhf import algorithms, hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.models.classifier import RewardModel
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Metrics, TrainingExample, Weights
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.lr_schedule import learning_rate
from ray_rlhf.training.model_runner import ModelRunner
from ray_rlhf.training.offline_loss import Training, mean_loss
from ray_rlhf.training.state import State


class OfflineLearner:
    """Training examples go in, and the update's metrics come out.

    `reward_moments` are the mean and standard deviation of the data's rewards, for ILQL.
    """

    def __init__(
        self,
        config: Config,
        reward_moments: tuple[float, float] = (0.0, 1.0),
        ranks: Ranks = SINGLE_RANK,
        start: State | None = None,
    ) -> None:
        self.config, self.step = config, 0
        self.model = (RewardModel if config.classifies else Policy)(config, learning=True)
        if self.model.q_heads:
            self.model.q_heads.reward_moments.copy_(torch.tensor(reward_moments))
        self.engine = Engine(self.model, config, ranks, start)
        self.runner = ModelRunner(self.model, self.engine.forward, ranks)
        self.algorithm = algorithms.build_offline(self.model, self.engine.forward)
        if start:
            self.step = start.step
            self.algorithm.load_state_dict(start.get_mixed(self.algorithm.state_name))

    def learn(self, examples: list[TrainingExample]) -> Metrics:
        """Take one step, which is one optimiser update."""
        self.step += 1
        self.engine.begin_step(self.step, examples[0].sequences[0])
        training = Training(self.step, self.engine.backward)
        accumulate = partial(mean_loss, self.algorithm, self.runner, examples, training)
        rate = learning_rate(self.config.train, self.step)
        metrics, norm = self.engine.update(accumulate, rate)
        if norm is not None and self.model.q_heads:
            with self.engine.gathered():
                self.algorithm.after_update(self.step)
        return metrics | {
            "grad_norm": math.nan if norm is None else norm,
            "learning_rate": rate,
            "updates/skipped": int(norm is None),
            "tokens": sum(len(one.ids) for example in examples for one in example.sequences),
            **self.engine.metrics(),
            **hardware.peak_memory(),
        }

    def weights(self) -> Weights:
        assert isinstance(self.model, Policy)
        with self.engine.gathered():
            return Weights(self.step, self.model.export_weights())

    def state(self) -> State:
        state = State(self.step)
        self.engine.save(state)
        if self.model.added_rows:
            state.counters["tokens"] = self.model.added_rows.ids.tolist()
        state.put_mixed(self.algorithm.state_name, self.algorithm.state_dict())
        return state
