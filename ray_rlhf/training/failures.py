"""An error on one rank is raised on all, so that they can still save a checkpoint together."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ray_rlhf.errors import RunError
from ray_rlhf.training.collectives import Ranks


@contextmanager
def raising_together(ranks: Ranks) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. The block must have no collective."""
    try:
        yield
    except Exception as error:
        ranks.all_gather(_picklable(error))
        raise
    theirs: list[Exception | None] = ranks.all_gather(None)
    for other in filter(None, theirs):
        raise other


def _picklable(error: Exception) -> Exception:
    if isinstance(error, RunError | torch.OutOfMemoryError):
        return error
    return RunError("".join(traceback.format_exception(error)).rstrip())
