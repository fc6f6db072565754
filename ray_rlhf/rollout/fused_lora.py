"""The policy's adapters for decoding: cast once, and fused into as few matmuls as possible.

They live in buffers of the model's dtype. A new version is copied into the same buffers, so a CUDA
graph that reads them stays valid.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.models.adapter_model import POLICY
from ray_rlhf.models.lora.layers import LoraLinear
from ray_rlhf.models.policy import Policy


@dataclass
class _SharedInput:
    """Layers with the same input, such as queries, keys and values, share one matmul with A."""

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


class FusedLora:
    def __init__(self, policy: Policy) -> None:
        self.switch, like = policy.switch, policy.model.get_input_embeddings().weight
        # Each adapter's weights, and their two buffers.
        self.copies: list[tuple[Any, Tensor, Tensor]] = []
        for layers in _by_input(policy):
            ranks = [[len(one.lora_A) for one in _lora_weights(layer)] for layer in layers]
            inputs = _lora_weights(layers[0])[0].lora_A.shape[1]
            shared, start = _SharedInput(like.new_zeros(sum(map(sum, ranks)), inputs)), 0
            for layer, own in zip(layers, ranks, strict=True):
                lora_A = shared.lora_A[start : start + sum(own)]
                lora_B = like.new_zeros(sum(own), len(_lora_weights(layer)[0].lora_B))
                layer.fused, start = _FusedLayer(shared, start, lora_B), start + sum(own)
                buffers = lora_A.split(own), lora_B.split(own)
                self.copies += zip(_lora_weights(layer), *buffers, strict=True)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the policy's adapters in as they are now."""
        for lora_weights, lora_A, lora_B in self.copies:
            lora_A.copy_(lora_weights.lora_A)
            lora_B.copy_(lora_weights.lora_B.T).mul_(lora_weights.scale)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.switch.fused = True
        try:
            yield
        finally:
            self.switch.fused = False


def _lora_weights(layer: LoraLinear) -> list[Any]:
    return [layer.adapters[name] for name in POLICY if name in layer.adapters]


@torch.no_grad()
def _by_input(policy: Policy) -> list[list[LoraLinear]]:
    """The adapted layers, grouped by the tensor that they read, in the order of their calls."""
    layers = [one for one in policy.model.modules() if isinstance(one, LoraLinear)]
    layers = [layer for layer in layers if _lora_weights(layer)]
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
