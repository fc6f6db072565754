"""The algorithms: tensors in, losses and metrics out."""

from ray_rlhf.algorithms.base import Algorithm
from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.importing import implementation


def build(settings: OnlineSettings) -> Algorithm:
    """An online method is the `Algorithm` in the module that has its name."""
    return implementation(f"{__name__}.{settings.name}", Algorithm)(settings)
