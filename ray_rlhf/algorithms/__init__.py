"""The algorithms, one in each module. `algorithm.name` is the name of the module."""

from collections.abc import Callable
from typing import Any

from ray_rlhf.algorithms.base import Algorithm
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.importing import find_subclass


def build(settings: OnlineSettings) -> Algorithm:
    return find_subclass(f"{__name__}.{settings.name}", Algorithm)(settings)


def build_offline(model: Any, forward: Callable[..., Any]) -> OfflineAlgorithm:
    name = model.config.algorithm.name
    return find_subclass(f"{__name__}.{name}", OfflineAlgorithm)(model, forward)
