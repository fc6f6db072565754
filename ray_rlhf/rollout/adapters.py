"""The policy's adapters as the sampler computes them: cast once, and in as few products as may be.

They live in buffers of the model's dtype. A new version is copied in place, so a CUDA graph that
reads the buffers stays valid.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.models.overlays import LoraLinear
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.roles import POLICY


@dataclass
class _SharedInput:
    """Layers that read the same tensor, as queries, keys and values do, take one product of it."""

    lora_A: Tensor  # [the ranks of all their adapters, inputs]
    product: Tensor | None = None


@dataclass(frozen=True)
class _FusedLayer:
    shared: _SharedInput
    start: int  # of this layer's ranks among the shared ones
    lora_B: Tensor  # [ranks, outputs], with the scale in it

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        shared, end = self.shared, self.start + len(self.lora_B)
        product = shared.product if self.start else x.flatten(0, -2) @ shared.lora_A.T
        assert product is not None
        shared.product = product if end < len(shared.lora_A) else None
        return y.flatten(0, -2).addmm_(product[:, self.start : end], self.lora_B).view_as(y)


class FusedAdapters:
    def __init__(self, policy: Policy) -> None:
        self.switch, like = policy.switch, policy.model.get_input_embeddings().weight
        self.copies: list[tuple[Any, Tensor, Tensor]] = []  # factors, and their two buffers
        for layers in _by_input(policy):
            ranks = [[len(one.down) for one in _factors(layer)] for layer in layers]
            inputs = _factors(layers[0])[0].down.shape[1]
            shared, start = _SharedInput(like.new_zeros(sum(map(sum, ranks)), inputs)), 0
            for layer, own in zip(layers, ranks, strict=True):
                lora_A = shared.lora_A[start : start + sum(own)]
                lora_B = like.new_zeros(sum(own), len(_factors(layer)[0].up))
                layer.fused, start = _FusedLayer(shared, start, lora_B), start + sum(own)
                buffers = lora_A.split(own), lora_B.split(own)
                self.copies += zip(_factors(layer), *buffers, strict=True)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the policy's adapters in as they are now."""
        for factors, lora_A, lora_B in self.copies:
            lora_A.copy_(factors.down)
            lora_B.copy_(factors.up.T).mul_(factors.scale)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.switch.fused = True
        try:
            yield
        finally:
            self.switch.fused = False


def _factors(layer: LoraLinear) -> list[Any]:
    return [layer.factors[name] for name in POLICY if name in layer.factors]


@torch.no_grad()
def _by_input(policy: Policy) -> list[list[LoraLinear]]:
    """The adapted layers, grouped by the tensor that they read, in the order of their calls."""
    layers = [one for one in policy.model.modules() if isinstance(one, LoraLinear)]
    layers = [layer for layer in layers if _factors(layer)]
    calls: list[tuple[LoraLinear, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda own, args: calls.append((own, args[0])))
            hooks.enter_context(hook)
        ids = torch.ones(1, 1, dtype=torch.long, device=policy.model.device)
        policy.backbone.run(input_ids=ids, use_cache=False)
    counts, groups = Counter(layer for layer, _ in calls), dict[int, list[LoraLinear]]()
    for layer, tensor in calls:
        if counts[layer] == 1:
            groups.setdefault(id(tensor), []).append(layer)
    return [*groups.values(), *([layer] for layer in layers if counts[layer] != 1)]
