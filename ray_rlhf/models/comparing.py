"""Telling a shortcut's fault from rounding, for the probes.

No fixed tolerance can, since trained models amplify rounding by very different amounts. So the
plain path runs a second time, and a shortcut may differ from it by a few times as much as it
differs from itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

MARGIN = 4  # times the plain path's own difference
_NEGLIGIBLE = 1e-4  # of a token's state
_SUMS = 32 * torch.finfo(torch.float32).eps  # products are added up in float32, in any order

States = Sequence[Tensor]  # each [rows, tokens, width]


@dataclass(frozen=True)
class Comparer:
    """Compares the states of passes through one model.

    Under ZeRO-3 all ranks must run the same passes, so `on_any_rank` shares each decision.
    """

    dtype: torch.dtype
    on_any_rank: Callable[[bool], bool] = bool

    def fault(self, found: States, plain: States, again: Callable[[], States]) -> str | None:
        """How `found` differs from `plain`, or None if rounding explains it.

        `again` runs the plain path once more, and is called only if the two differ. It should be
        `rounding_otherwise`, unless the shortcut runs the very same kernels.
        """
        errors = self._errors(found, plain)
        if not self.on_any_rank(not errors.max() <= _NEGLIGIBLE):
            return None
        limits = MARGIN * self._errors(again(), plain) + _NEGLIGIBLE
        worst = (errors / limits).nan_to_num(torch.inf).argmax()
        error, limit = errors[worst].item(), limits[worst].item()
        if not self.on_any_rank(not error <= limit):
            return None
        return f"by {error:.2g} of the norm, where rounding explains {limit:.2g}"

    def equal(self, found: States, plain: States) -> bool:
        """Whether every token's state is the same, even in 16 bits."""
        errors = replace(self, dtype=torch.float32)._errors(found, plain)
        return not self.on_any_rank(not errors.max() <= _NEGLIGIBLE)

    def nudged(self, tensor: Tensor, seed: int = 0) -> Tensor:
        """With a random error of the size of one rounding in each element."""
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
        wide, size = tensor.float(), max(torch.finfo(self.dtype).eps, _SUMS)
        return (wide + wide * noise.to(tensor.device) * size).to(tensor.dtype)

    @contextmanager
    def rounding_otherwise(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """In the context, each block's input and output are `nudged`, as by another kernel."""
        seeds = iter(range(2**31))

        def nudge(_: nn.Module, *seen: Any) -> Any:
            states = seen[-1]  # the arguments before the block, and the output after it
            if isinstance(states, Tensor):
                return self.nudged(states, next(seeds))
            if states and isinstance(states[0], Tensor):
                return self.nudged(states[0], next(seeds)), *states[1:]
            return None

        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(nudge))
                hooks.enter_context(block.register_forward_hook(nudge))
            yield

    def _errors(self, found: States, plain: States) -> Tensor:
        """The relative error of each row of each state: that of its worst token.

        In 16 bits the median token counts, since rounding may send a few to other experts.
        """
        errors = []
        for own, right in zip(found, plain, strict=True):
            own, right = own.float(), right.float()
            gaps = torch.where(own == right, 0, own - right).norm(dim=-1)  # a logit may be -inf
            gaps = gaps / right.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=1e-12)
            errors.append(gaps.amax(1) if self.dtype.itemsize == 4 else gaps.median(1).values)
        return torch.cat(errors).cpu()
