"""Comparing the hidden states of two passes, for the probes."""

import torch
from torch import Tensor


def agree(found: Tensor, right: Tensor, dtype: torch.dtype) -> bool:
    """Whether states of [..., width] are equal, up to the rounding of a model in this dtype.

    In 16 bits the median token counts, since rounding may send a few to other experts.
    """
    found, right = found.float(), right.float()
    errors = (found - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-12)
    return bool(errors.max() <= 1e-3 if dtype.itemsize == 4 else errors.median() <= 0.05)
