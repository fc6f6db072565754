"""Shaping of the summed rewards before an algorithm sees them."""

import torch
from torch import Tensor

from ray_rlhf.config.algorithms import OnlineSettings

_FAILURE_MARGIN = 0.1


class ScoreShaper:
    """Subtracts the length penalties, divides by the running standard deviation, and clips."""

    def __init__(self, settings: OnlineSettings) -> None:
        self.settings = settings
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def __call__(self, scores: Tensor, ended: Tensor, spare: Tensor) -> Tensor:
        """All are [samples]. A NaN stays NaN. `spare` is a response's tokens short of the limit."""
        if span := self.settings.overlong_tokens:
            scores = scores - (1 - spare.double() / span).clamp(0, 1)
        scores = torch.where(ended, scores, scores - self.settings.missing_eos_penalty)
        if self.settings.scale_scores:
            for score in scores[~scores.isnan()].tolist():  # Welford's update
                self.count += 1
                gap = score - self.mean
                self.mean += gap / self.count
                self.squares += gap * (score - self.mean)
            if self.squares > 0:
                scores = scores / (self.squares / (self.count - 1)) ** 0.5
        if clip := self.settings.score_clip:
            scores = scores.clamp(-clip, clip)
        return scores


def failures_last(scores: Tensor, failed: Tensor, group_size: int) -> Tensor:
    """Put each failure just below its group's lowest score, or without groups the batch's.

    Both are [samples]. A failure comes with its worst possible score, which counts as one of those.
    """
    size = group_size if group_size > 1 else len(scores)
    lowest = scores.nan_to_num(nan=torch.inf).view(-1, size).amin(1).repeat_interleave(size)
    return torch.where(failed, lowest - _FAILURE_MARGIN, scores)
