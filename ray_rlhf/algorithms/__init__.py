"""The algorithms, one in each module. `algorithm.name` is the name of the module."""

from collections.abc import Callable
from typing import Any

from ray_rlhf.algorithms.base import Algorithm
from ray_rlhf.algorithms.custom import check_instance, custom_class
from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.config.algorithms import CustomSettings, MethodSettings, OnlineSettings
from ray_rlhf.config.user_code import user_errors
from ray_rlhf.core.importing import find_subclass


def build(settings: OnlineSettings) -> Algorithm:
    return _build(settings, Algorithm)


def build_offline(
    settings: MethodSettings, model: Any, forward: Callable[..., Any]
) -> OfflineAlgorithm:
    return _build(settings, OfflineAlgorithm, model, forward)


def _build(settings: MethodSettings, base: type, *given: Any) -> Any:
    if isinstance(settings, CustomSettings):
        with user_errors(settings.path):
            algorithm = custom_class(settings)(settings, *given, **settings.args)
            check_instance(algorithm)
    else:
        algorithm = find_subclass(f"{__name__}.{settings.name}", base)(settings, *given)
    algorithm.mark_initial()
    return algorithm
