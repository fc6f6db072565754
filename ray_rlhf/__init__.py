"""RLHF with LoRA on Ray. The names in `__all__` are the public interface, and no others are."""

from ray_rlhf.api import sweep, train
from ray_rlhf.config.algorithms import (
    DPOSettings,
    GRPOSettings,
    ILQLSettings,
    PPOSettings,
    RewardModelSettings,
    RLOOSettings,
    SFTSettings,
)
from ray_rlhf.config.data import DataSettings, DataSource
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.model import Headers, LoraSettings, ModelSettings
from ray_rlhf.config.rewards import FunctionReward, HttpReward, MathReward, ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.training import EvalSettings, TrackingSettings, TrainSettings
from ray_rlhf.config.workers import ClusterSettings, LearnerSettings, RoleSettings, RolloutSettings
from ray_rlhf.errors import InputError, RewardError, RunError
from ray_rlhf.sweeps.settings import SweepSettings

__all__ = [
    "ClusterSettings",
    "Config",
    "DPOSettings",
    "DataSettings",
    "DataSource",
    "EvalSettings",
    "FunctionReward",
    "GRPOSettings",
    "Headers",
    "HttpReward",
    "ILQLSettings",
    "InputError",
    "LearnerSettings",
    "LoraSettings",
    "MathReward",
    "ModelReward",
    "ModelSettings",
    "PPOSettings",
    "RLOOSettings",
    "RewardError",
    "RewardModelSettings",
    "RoleSettings",
    "RolloutSettings",
    "RunError",
    "SFTSettings",
    "SweepSettings",
    "TrackingSettings",
    "TrainSettings",
    "load_config",
    "sweep",
    "train",
]
