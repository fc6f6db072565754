"""Putting several runs' adapters on one loaded base."""

import torch

from ray_rlhf.models.lora.layers import LoraWeights, add_lora
from ray_rlhf.models.policy import Policy

Adapter = dict[str, LoraWeights]  # by layer; it is empty for the base itself


def install_adapters(policy: Policy, adapters: list[Adapter]) -> list[tuple[str, ...]]:
    """Each is whole, with any starting adapter in it. Returns how the switch selects each.

    The engine sizes its buffers by the policy's own adapter. So that becomes zeros, on every layer
    that any of these adapts, with the highest of their ranks there.
    """
    widest: Adapter = {}
    for slot, adapter in enumerate(adapters):
        for path, weights in adapter.items():
            weights.to(policy.model.device)
            if path not in widest or widest[path].rank < weights.rank:
                widest[path] = weights
        add_lora(policy.model, policy.switch, f"served{slot}", adapter)
    policy.adapters["start"] = {}
    policy.adapters["policy"] = {
        path: LoraWeights(torch.zeros_like(own.lora_A), torch.zeros_like(own.lora_B), 1.0)
        for path, own in widest.items()
    }
    return [(f"served{slot}",) for slot in range(len(adapters))]
