"""RLHF with LoRA on Ray. The names in `__all__` are the public interface, and no others are."""

from ray_rlhf.api import train
from ray_rlhf.config.algorithms import GRPOSettings, PPOSettings, RLOOSettings
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.rewards import FunctionReward, HttpReward, MathReward, ModelReward
from ray_rlhf.config.settings import (
    ClusterSettings,
    Config,
    DataSettings,
    DataSource,
    EvalSettings,
    LearnerSettings,
    LoraSettings,
    ModelSettings,
    RoleSettings,
    RolloutSettings,
    TrainSettings,
)
from ray_rlhf.errors import InputError, RewardError, RunError

__all__ = [
    "ClusterSettings",
    "Config",
    "DataSettings",
    "DataSource",
    "EvalSettings",
    "FunctionReward",
    "GRPOSettings",
    "HttpReward",
    "InputError",
    "LearnerSettings",
    "LoraSettings",
    "MathReward",
    "ModelReward",
    "ModelSettings",
    "PPOSettings",
    "RLOOSettings",
    "RewardError",
    "RoleSettings",
    "RolloutSettings",
    "RunError",
    "TrainSettings",
    "load_config",
    "train",
]
