"""RLHF with LoRA on Ray. The names in `__all__` are the public interface, and no others are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_rlhf.api import evaluate, export, generate, sweep, train
from ray_rlhf.config.algorithms import (
    DistillSettings,
    DPOSettings,
    GRPOSettings,
    ILQLSettings,
    KTOSettings,
    PPOSettings,
    RewardModelSettings,
    RLOOSettings,
    SFTSettings,
)
from ray_rlhf.config.data import DataSettings, DataSource, MixedSource
from ray_rlhf.config.env import AgentCommand, EnvSettings, McpServer
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.model import Headers, LoraSettings, ModelSettings
from ray_rlhf.config.rewards import (
    CodeReward,
    FunctionReward,
    HttpReward,
    JudgeReward,
    MathReward,
    ModelReward,
)
from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.training import CallbackSettings, EvalSettings, TrackingSettings, TrainSettings
from ray_rlhf.config.workers import ClusterSettings, LearnerSettings, RoleSettings, RolloutSettings
from ray_rlhf.core.errors import InputError, RewardError, RunError
from ray_rlhf.core.records import Failed, Outputs, Tokens, TrainingExample
from ray_rlhf.driver.callbacks import Callback
from ray_rlhf.sweeps.settings import SweepSettings

if TYPE_CHECKING:
    from ray_rlhf.algorithms.base import Algorithm, Experience, Loss, Targets
    from ray_rlhf.algorithms.offline import OfflineAlgorithm
    from ray_rlhf.cluster.session import ray_session
    from ray_rlhf.driver.trajectories import Trajectory
    from ray_rlhf.trainer import Trainer

# These need torch, which is slow to load, so each is imported when it is first used.
_LAZY = dict.fromkeys(("Algorithm", "Experience", "Loss", "Targets"), "ray_rlhf.algorithms.base")
_LAZY["OfflineAlgorithm"] = "ray_rlhf.algorithms.offline"
_LAZY["ray_session"] = "ray_rlhf.cluster.session"
_LAZY |= {"Trainer": "ray_rlhf.trainer", "Trajectory": "ray_rlhf.driver.trajectories"}

__all__ = [
    "AgentCommand",
    "Algorithm",
    "Callback",
    "CallbackSettings",
    "ClusterSettings",
    "CodeReward",
    "Config",
    "DPOSettings",
    "DataSettings",
    "DataSource",
    "DistillSettings",
    "EnvSettings",
    "EvalSettings",
    "Experience",
    "Failed",
    "FunctionReward",
    "GRPOSettings",
    "Headers",
    "HttpReward",
    "ILQLSettings",
    "InputError",
    "JudgeReward",
    "KTOSettings",
    "LearnerSettings",
    "LoraSettings",
    "Loss",
    "MathReward",
    "McpServer",
    "MixedSource",
    "ModelReward",
    "ModelSettings",
    "OfflineAlgorithm",
    "Outputs",
    "PPOSettings",
    "RLOOSettings",
    "RewardError",
    "RewardModelSettings",
    "RoleSettings",
    "RolloutSettings",
    "RunError",
    "SFTSettings",
    "SandboxSettings",
    "SweepSettings",
    "Targets",
    "Tokens",
    "TrackingSettings",
    "TrainSettings",
    "Trainer",
    "TrainingExample",
    "Trajectory",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "ray_session",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ray_rlhf' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)
