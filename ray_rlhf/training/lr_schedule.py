"""The learning rate of each step."""

import math

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.training import TrainSettings


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Steps count from 1. The warm-up ends at the peak, and no step has a rate of zero."""
    peak, warmup = not_auto(settings.learning_rate), settings.warmup_steps
    if warmup < 1:
        warmup = math.ceil(round(warmup * not_auto(settings.steps), 6))
    if step <= warmup:
        return peak * step / warmup
    done = (step - warmup - 1) / (not_auto(settings.steps) - warmup)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[settings.schedule]
