"""The learning rate of each step."""

import math

from ray_rlhf.config.specs import ScheduleSpec


def learning_rate(schedule: ScheduleSpec, step: int) -> float:
    """Steps count from 1. The warm-up ends at the peak, and no step has a rate of zero.

    The rate decays no further after the schedule's last step.
    """
    peak, warmup, steps = schedule.peak, schedule.warmup, schedule.steps
    if warmup < 1:
        warmup = math.ceil(round(warmup * steps, 6))
    if step <= warmup:
        return peak * step / warmup
    done = (min(step, steps) - warmup - 1) / (steps - warmup) if steps > warmup else 0
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[schedule.shape]
