"""Activation compression as in GACT (Liu et al. 2022)."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ray_rlhf.models.activations.low_bit import LowBitTensor
from ray_rlhf.models.activations.saved_tensors import Restore, Site, intercepting

# For each level: its bits, and whether they are a mean that is allocated by sensitivity.
LEVELS = {
    "L1": (4, False),
    "L1.1": (8, False),
    "L1.2": (2, False),
    "L2": (4, True),
    "L2.1": (3, True),
    "L2.2": (2, True),
}
_SENSITIVE = ("attention", "norm")  # at 4 bits these ruin the gradient
_MOST_BITS, _PROBING_BITS = 8, 4


class Compressor:
    """Within `compressing`, the blocks save their activations in a few bits each."""

    def __init__(self, level: str, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.bits, self.adaptive = LEVELS[level]
        self.blocks, self.generator = blocks, torch.Generator(device)
        self.bits_by_site: dict[str, int] = {}
        self.stored_bytes = self.exact_bytes = 0

    def compressing(self) -> AbstractContextManager[None]:
        return intercepting(self.blocks, self._compress)

    def measure(
        self, loss: Callable[[], Tensor], parameters: Sequence[Tensor]
    ) -> tuple[dict[str, float], dict[str, int]]:
        """How far rounding each site alone moves the gradient, and each site's size."""
        sizes: Counter[str] = Counter()
        rounding: str | None = None

        def store(vector: Tensor, site: Site) -> Restore:
            sizes[site.name] += len(vector)

            def restore() -> Tensor:
                if site.name != rounding:
                    return vector
                return LowBitTensor.of(vector, _PROBING_BITS, self.generator).restored()

            return restore

        def gradient() -> Tensor:
            parts = torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)
            return torch.cat([part.flatten() for part in parts if part is not None])

        with intercepting(self.blocks, store):
            total = loss()
        exact, sensitivity = gradient(), {}
        for rounding in sizes:
            sensitivity[rounding] = (gradient() - exact).square().sum().nan_to_num(1e30).item()
        return sensitivity, sizes

    def _compress(self, vector: Tensor, site: Site) -> Restore:
        fixed = _MOST_BITS if site.kind in _SENSITIVE else self.bits
        compressed = LowBitTensor.of(
            vector, self.bits_by_site.get(site.name, fixed), self.generator
        )
        self.stored_bytes += compressed.nbytes
        self.exact_bytes += vector.nbytes
        return compressed.restored


def allocate_bits(
    sensitivity: dict[str, float], sizes: dict[str, int], mean: int
) -> dict[str, int]:
    """Each site's bits, to minimise Σ sensitivity / (2^bits - 1)² at this mean over all values."""
    bits, left = dict.fromkeys(sizes, 1), (mean - 1) * sum(sizes.values())

    def gain(site: str) -> float:
        now, then = ((2 ** (bits[site] + more) - 1) ** -2 for more in (0, 1))
        return (sensitivity[site] + 1e-30) * (now - then) / sizes[site]

    while able := [site for site in sizes if bits[site] < _MOST_BITS and sizes[site] <= left]:
        best = max(able, key=gain)
        bits[best], left = bits[best] + 1, left - sizes[best]
    return bits
