"""GACT (Liu et al. 2022): how many bits each saved activation gets."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ray_rlhf.models.activations import Restore, Site, storing
from ray_rlhf.models.packing import Squeezed

# Bits, and whether they are a mean that follows the sensitivities.
LEVELS = {
    "L1": (4, False),
    "L1.1": (8, False),
    "L1.2": (2, False),
    "L2": (4, True),
    "L2.1": (3, True),
    "L2.2": (2, True),
}
_SENSITIVE = ("attention", "norm")  # at 4 bits, these leave nothing of the gradient
_MOST_BITS, _PROBING_BITS = 8, 4


class Compressor:
    def __init__(self, level: str, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.bits, self.adaptive = LEVELS[level]
        self.blocks, self.generator = blocks, torch.Generator(device)
        self.allotted: dict[str, int] = {}  # by site
        self.stored_bytes = self.exact_bytes = 0

    def compressing(self) -> AbstractContextManager[None]:
        return storing(self.blocks, self._squeeze)

    def measure(
        self, loss: Callable[[], Tensor], parameters: Sequence[Tensor]
    ) -> tuple[dict[str, float], dict[str, int]]:
        """Each site's sensitivity, by rounding it alone, and its size."""
        sizes: Counter[str] = Counter()
        rounding: str | None = None

        def store(flat: Tensor, site: Site) -> Restore:
            sizes[site.name] += len(flat)

            def restore() -> Tensor:
                if site.name != rounding:
                    return flat
                return Squeezed.of(flat, _PROBING_BITS, self.generator).restored()

            return restore

        def gradient() -> Tensor:
            parts = torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)
            return torch.cat([part.flatten() for part in parts if part is not None])

        with storing(self.blocks, store):
            total = loss()
        exact, sensitivity = gradient(), {}
        for rounding in sizes:
            sensitivity[rounding] = (gradient() - exact).square().sum().nan_to_num(1e30).item()
        return sensitivity, sizes

    def _squeeze(self, flat: Tensor, site: Site) -> Restore:
        fixed = _MOST_BITS if site.kind in _SENSITIVE else self.bits
        squeezed = Squeezed.of(flat, self.allotted.get(site.name, fixed), self.generator)
        self.stored_bytes += squeezed.nbytes
        self.exact_bytes += flat.nbytes
        return squeezed.restored


def allot(sensitivity: dict[str, float], sizes: dict[str, int], mean: int) -> dict[str, int]:
    """Bits that make Σ sensitivity / (2^bits - 1)² small, within a mean over all the numbers."""
    bits, left = dict.fromkeys(sizes, 1), (mean - 1) * sum(sizes.values())

    def gain(site: str) -> float:
        now, then = ((2 ** (bits[site] + more) - 1) ** -2 for more in (0, 1))
        return (sensitivity[site] + 1e-30) * (now - then) / sizes[site]

    while able := [site for site in sizes if bits[site] < _MOST_BITS and sizes[site] <= left]:
        best = max(able, key=gain)
        bits[best], left = bits[best] + 1, left - sizes[best]
    return bits
