"""The sampler's adapters: stacked in fixed buffers, so that one batch can mix them.

Each adapter has a slot, in the model's dtype, with zeros beyond its own ranks and layers. A new
version is copied into the same buffers, so a CUDA graph that reads them stays valid.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ray_rlhf.core.errors import InputError
from ray_rlhf.models.lora.layers import LoraLinear, LoraWeights, add_product
from ray_rlhf.models.matmul import thin_matmul
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.recurrent.mixers import mixing
from ray_rlhf.models.recurrent.packed import PackedRecurrence, StateRun


@dataclass
class _SharedInput:
    """Layers with the same input, such as queries, keys and values, share one matmul with A."""

    lora_A: Tensor  # [the ranks of all their slots, inputs]
    owners: Tensor | None  # the slot of each of those ranks, if there are several
    product: Tensor | None = None

    def project(self, x: Tensor, slots: Tensor) -> Tensor:
        product = thin_matmul(x.flatten(0, -2), self.lora_A.T)
        return product if self.owners is None else product.where(slots[:, None] == self.owners, 0)


@dataclass(frozen=True)
class _StackedLayer:
    shared: _SharedInput
    start: int  # of this layer's ranks among the shared ones
    lora_B: Tensor  # [the ranks of all slots, outputs], with the scales in it

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        shared, end = self.shared, self.start + len(self.lora_B)
        product = shared.product if self.start else shared.project(x, slots)
        assert product is not None
        shared.product = product if end < len(shared.lora_A) else None
        return add_product(y, product[:, self.start : end], self.lora_B)


class _Buffers(NamedTuple):
    lora_A: Tensor  # [slots, ranks, inputs]
    lora_B: Tensor  # [slots, ranks, outputs]


class StackedLora:
    """Room for `slots` adapters on the layers that the policy adapts, of its rank or `rank`.

    The run's frozen starting adapter is part of each.
    """

    def __init__(self, policy: Policy, slots: int = 1, rank: int = 0) -> None:
        self.policy, self.versions = policy, [0] * slots
        self._buffers: dict[str, _Buffers] = {}
        self._layers: dict[LoraLinear, _StackedLayer] = {}
        own = policy.adapters.get("policy", {})
        unstacked = policy.added_rows or policy.q_heads or any(w.for_experts for w in own.values())
        if slots > 1 and (unstacked or not own):
            raise InputError("a batch can mix adapters only if they are LoRA on linear layers")
        ranks = Counter({path: weights.rank for path, weights in policy.adapters["start"].items()})
        ranks.update({path: max(weights.rank, rank) for path, weights in own.items()})
        for layers in _by_input(policy):
            self._allocate(layers, ranks)

    def _allocate(self, layers: dict[str, LoraLinear], ranks: Mapping[str, int]) -> None:
        """For layers with one input."""
        like, slots = self.policy.model.get_input_embeddings().weight, len(self.versions)
        owners = torch.cat([torch.arange(slots).repeat_interleave(ranks[path]) for path in layers])
        lora_A = like.new_zeros(len(owners), _widths(next(iter(layers.values())))[0])
        shared, start = _SharedInput(lora_A, owners.to(like.device) if slots > 1 else None), 0
        for path, layer in layers.items():
            lora_B = like.new_zeros(slots * ranks[path], _widths(layer)[1])
            self._layers[layer] = _StackedLayer(shared, start, lora_B)
            stacks = lora_A[start : start + len(lora_B)], lora_B
            self._buffers[path] = _Buffers(*(own.view(slots, ranks[path], -1) for own in stacks))
            start += len(lora_B)

    @torch.no_grad()
    def load(self, slot: int, adapter: Mapping[str, LoraWeights]) -> None:
        """Put the adapter, by its layers' names, in place of the one in this slot."""
        start = self.policy.adapters["start"]
        if len(self.versions) > 1:
            self._check(adapter)
        for path, buffers in self._buffers.items():
            lora_A, lora_B, at = buffers.lora_A[slot], buffers.lora_B[slot], 0
            for weights in filter(None, (start.get(path), adapter.get(path))):
                lora_A[at : at + weights.rank].copy_(weights.lora_A)
                lora_B[at : at + weights.rank].copy_(weights.lora_B.T).mul_(weights.scale)
                at += weights.rank
            if at < len(lora_B):
                lora_B[at:] = lora_A[at:] = 0
        self.versions[slot] += 1

    @contextmanager
    def in_use(self, slots: Tensor) -> Iterator[None]:
        """In the block, each token of a pass has the adapter in its entry of `slots`."""
        for layer, stacked in self._layers.items():  # another sampler may share the policy
            vars(layer)["stacked"] = stacked
        self.policy.switch.slots = slots
        try:
            yield
        finally:
            self.policy.switch.slots = None

    def _check(self, adapter: Mapping[str, LoraWeights]) -> None:
        for path, weights in adapter.items():
            room = self._buffers[path].lora_B.shape[1] if path in self._buffers else 0
            room -= _rank(self.policy.adapters["start"].get(path))
            if weights.rank > room:
                raise InputError(
                    f"the adapter has rank {weights.rank} on {path}, where the sampler has room "
                    f"for {max(room, 0)}"
                )
        # The other rows multiply it by zero, which would not hide a NaN.
        tensors = (tensor for weights in adapter.values() for tensor in weights.parameters())
        finite = [tensor.isfinite().all() for tensor in tensors]
        if finite and not torch.stack(finite).all():
            raise InputError("the adapter's weights are not finite; lower train.learning_rate")


def _rank(weights: LoraWeights | None) -> int:
    return weights.rank if weights else 0


def _widths(layer: LoraLinear) -> tuple[int, int]:
    weights = next(iter(layer.adapters.values()))
    assert isinstance(weights, LoraWeights)
    return weights.lora_A.shape[1], len(weights.lora_B)


@torch.no_grad()
def _by_input(policy: Policy) -> list[dict[str, LoraLinear]]:
    """The adapted layers, grouped by the tensor that they read, in the order of their calls."""
    adapted = policy.adapters["start"] | policy.adapters.get("policy", {})
    modules = {policy.model.get_submodule(path): path for path in adapted}
    paths = {layer: path for layer, path in modules.items() if isinstance(layer, LoraLinear)}
    calls: list[tuple[LoraLinear, Tensor]] = []
    with ExitStack() as hooks:
        for layer in paths:
            hook = layer.register_forward_pre_hook(lambda own, args: calls.append((own, args[0])))
            hooks.enter_context(hook)
        ids = torch.ones(1, 1, dtype=torch.long, device=policy.model.device)
        # A packed row parts a mixer's first layers from any others that read the same tensor.
        recurrence = PackedRecurrence([StateRun(1, None, 0)], ids.device)
        with mixing(policy.backbone.mixers, recurrence):
            policy.backbone.run(input_ids=ids, use_cache=False)
    counts, groups = Counter(layer for layer, _ in calls), dict[int, dict[str, LoraLinear]]()
    for layer, tensor in calls:
        if counts[layer] == 1:
            groups.setdefault(id(tensor), {})[paths[layer]] = layer
    others = ({path: layer} for layer, path in paths.items() if counts[layer] != 1)
    return [*groups.values(), *others]
