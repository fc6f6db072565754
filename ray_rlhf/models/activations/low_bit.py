"""Tensors in 1 to 8 bits a value: min-max scaled in groups, with stochastic rounding."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

GROUP = 128
_PLANES = (8, 4, 2, 1)  # any width up to 8 is a sum of these, and each packs evenly into bytes


@dataclass(frozen=True)
class LowBitTensor:
    planes: dict[int, Tensor]  # bytes, by the bits of each code that they hold
    low: Tensor  # [groups, 1]
    step: Tensor  # [groups, 1]
    size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, vector: Tensor, bits: int, generator: torch.Generator) -> Self:
        """Unbiased: on average, `restored` gives `vector`."""
        spare = -len(vector) % GROUP
        groups = torch.cat([vector, vector[-1:].expand(spare)]) if spare else vector
        groups, top = groups.view(-1, GROUP), 2**bits - 1
        low = groups.amin(1, keepdim=True).float()
        step = ((groups.amax(1, keepdim=True) - low) / top).clamp_(min=1e-30)
        # The noise is pairwise independent, and needs one random number for each row and column.
        rows, columns = (
            torch.rand(shape, generator=generator, device=vector.device)
            for shape in ((len(groups), 1), (1, GROUP))
        )
        codes = (rows + columns).frac_().addcdiv_(groups - low, step).clamp_(max=top)
        codes, planes = codes.to(torch.uint8), {}
        for width in (width for width in _PLANES if bits & width):
            planes[width] = _pack(codes if bits == width else codes & (2**width - 1), width)
            codes = codes >> width if bits % width else codes
        return cls(planes, low, step, len(vector), vector.dtype)

    def restored(self) -> Tensor:
        (width, plane), *others = self.planes.items()
        codes, shift = _unpack(plane, width), width
        for width, plane in others:
            codes, shift = codes | _unpack(plane, width) << shift, shift + width
        groups = codes.view(-1, GROUP).float().mul_(self.step).add_(self.low)
        return groups.view(-1)[: self.size].to(self.dtype)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.planes.values(), self.low, self.step))


def _pack(codes: Tensor, width: int) -> Tensor:
    packed, *others = codes.view(8 // width, -1)
    for number, other in enumerate(others, 1):
        packed = packed | other << number * width
    return packed


def _unpack(packed: Tensor, width: int) -> Tensor:
    if width == 8:
        return packed
    return torch.cat([packed >> shift & 2**width - 1 for shift in range(0, 8, width)])
