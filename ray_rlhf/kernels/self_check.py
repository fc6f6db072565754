"""Comparing a kernel with plain torch before its first use."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from ray_rlhf.core import notices
from ray_rlhf.core.errors import first_line

# Relative to a row's norm. The inputs are random, so a fault is far larger than these.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class SelfCheck:
    """Remembers which variants of a kernel work, and tells the user once if any does not.

    `compare(*variant)` yields pairs: a result on the device, and plain torch's on the CPU.
    """

    def __init__(self, name: str, compare: Callable[..., Iterable[tuple[Tensor, Tensor]]]) -> None:
        self.name, self.compare = name, compare
        self.verdicts: dict[Hashable, bool] = {}

    def passes(self, *variant: Hashable) -> bool:
        if variant not in self.verdicts:
            if _capturing():  # the check reads from the device, so it waits for a later call
                return False
            cause = self._fault(variant)
            if cause and all(self.verdicts.values()):
                notices.post(f"The {self.name} is not used, which costs only speed: {cause}")
            self.verdicts[variant] = cause is None
        return self.verdicts[variant]

    def _fault(self, variant: tuple[Hashable, ...]) -> str | None:
        try:
            with torch.no_grad():
                if all(_agree(found, plain) for found, plain in self.compare(*variant)):
                    return None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            # Triton's compilation errors start with a listing, and keep their cause apart.
            return getattr(error, "error_message", None) or first_line(error)
        return "its result differs from plain torch's"


def _agree(found: Tensor, plain: Tensor) -> bool:
    plain = plain.float().to(found.device)
    errors = (found.float() - plain).norm(dim=-1)
    sizes = plain.norm(dim=-1)
    return bool((errors <= _TOLERANCES[found.dtype] * sizes.maximum(sizes.mean())).all())


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
