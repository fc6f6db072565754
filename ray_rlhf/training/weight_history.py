"""The policy's recent weights, which later steps sample from when `max_staleness` is above 0."""

from collections.abc import Callable

import safetensors.torch

from ray_rlhf.core.records import Weights
from ray_rlhf.training.state import State


class WeightHistory:
    """Holds the last `length` versions. Version k is the policy after k steps."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.payloads: dict[int, bytes] = {}

    def get(self, version: int) -> Weights | None:
        return Weights(version, self.payloads[version]) if version in self.payloads else None

    def add(self, export: Callable[[], Weights]) -> None:
        """Add a version and drop the oldest. With a length of 0, `export` is not called."""
        if self.length:
            weights = export()
            self.payloads[weights.version] = weights.payload
            self.payloads.pop(weights.version - self.length, None)

    def save(self, state: State) -> None:
        for version, payload in self.payloads.items():
            state.put(f"lagging/{version}", safetensors.torch.load(payload))

    def restore(self, state: State) -> None:
        for version in range(max(state.step - self.length, 0), state.step):
            self.payloads[version] = safetensors.torch.save(state.get(f"lagging/{version}"))
