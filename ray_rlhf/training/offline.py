"""The learner of the offline methods: lessons in, new weights and metrics out."""

import math

import numpy as np
import torch

from ray_rlhf import hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.data.stream import Purpose
from ray_rlhf.models.classifier import RewardModel
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Lesson, Metrics
from ray_rlhf.training.engine import Engine
from ray_rlhf.training.objectives import OBJECTIVES
from ray_rlhf.training.schedule import learning_rate


class OfflineLearner:
    def __init__(self, config: Config, reward_moments: tuple[float, float] = (0.0, 1.0)) -> None:
        self.config, self.step = config, 0
        self.model = (RewardModel if config.classifies else Policy)(config, learning=True)
        if self.model.q_heads:
            self.model.q_heads.reward_moments.copy_(torch.tensor(reward_moments))
        self.engine = Engine(self.model, config)
        self.objective = OBJECTIVES[config.algorithm.name](self.model)

    def learn(self, lessons: list[Lesson]) -> Metrics:
        """One update."""
        self.step += 1
        seed = np.random.SeedSequence((self.config.seed, Purpose.DROPOUT, self.step))
        with self.model.dropping_out(int(seed.generate_state(1)[0])):
            metrics = self.objective.means(lessons, self.engine.forward, self.engine.backward)
        rate = learning_rate(self.config.train, self.step)
        norm = self.engine.step(rate)
        if norm is not None:
            self.objective.updated(self.step)
        return metrics | {
            "grad_norm": math.nan if norm is None else norm,
            "learning_rate": rate,
            "updates/skipped": int(norm is None),
            "tokens": sum(len(one.ids) for lesson in lessons for one in lesson.sequences),
            **hardware.peak_memory(),
        }
