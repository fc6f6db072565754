"""The algorithms: tensors in, losses and metrics out."""

from ray_rlhf.algorithms.base import Algorithm
from ray_rlhf.algorithms.grpo import GRPO
from ray_rlhf.algorithms.ppo import PPO
from ray_rlhf.algorithms.rloo import RLOO
from ray_rlhf.config.algorithms import OnlineSettings

ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "grpo": GRPO, "rloo": RLOO}


def build(settings: OnlineSettings) -> Algorithm:
    return ALGORITHMS[settings.name](settings)
