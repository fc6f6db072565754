"""The learner of the offline methods: lessons in, new weights and metrics out."""

import math

import torch

from ray_rlhf import hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.models.classifier import RewardModel
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Lesson, Metrics, Weights
from ray_rlhf.training import objectives
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.objectives.base import Learning
from ray_rlhf.training.ranks import ALONE, Ranks
from ray_rlhf.training.reading import Reader
from ray_rlhf.training.schedule import learning_rate
from ray_rlhf.training.state import State


class OfflineLearner:
    def __init__(
        self,
        config: Config,
        reward_moments: tuple[float, float] = (0.0, 1.0),
        ranks: Ranks = ALONE,
        start: State | None = None,
    ) -> None:
        self.config, self.step = config, 0
        self.model = (RewardModel if config.classifies else Policy)(config, learning=True)
        if self.model.q_heads:
            self.model.q_heads.reward_moments.copy_(torch.tensor(reward_moments))
        self.engine = Engine(self.model, config, ranks, start)
        self.reader = Reader(self.model, self.engine.forward, ranks)
        self.objective = objectives.build(self.reader)
        if start:
            self.step = start.step
            self.objective.restore(start)

    def weights(self) -> Weights:
        assert isinstance(self.model, Policy)
        with self.engine.gathered():
            return Weights(self.step, self.model.export_weights())

    def state(self) -> State:
        state = State(self.step)
        self.engine.save(state)
        self.objective.save(state)
        return state

    def learn(self, lessons: list[Lesson]) -> Metrics:
        """One update."""
        self.step += 1
        self.engine.begin(self.step, lessons[0].sequences[0])
        metrics = self.objective.means(lessons, Learning(self.step, self.engine.backward))
        rate = learning_rate(self.config.train, self.step)
        norm = self.engine.step(rate)
        if norm is not None and self.model.q_heads:
            with self.engine.gathered():
                self.objective.updated(self.step)
        return metrics | {
            "grad_norm": math.nan if norm is None else norm,
            "learning_rate": rate,
            "updates/skipped": int(norm is None),
            "tokens": sum(len(one.ids) for lesson in lessons for one in lesson.sequences),
            **hardware.peak_memory(),
        }
