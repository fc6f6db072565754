"""The adapters of a sweep's trials, in a sampler whose own policy is as deep and wide as any."""

import safetensors.torch
import torch

from ray_rlhf.core.records import TrialAdapter
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.policy import Policy

Adapter = dict[str, LoraWeights]


def read_adapter(stored: TrialAdapter) -> Adapter:
    tensors = safetensors.torch.load(stored.payload)
    paths = (name.removesuffix(".up") for name in tensors if name.endswith(".up"))
    return {
        path: LoraWeights(tensors[f"{path}.down"], tensors[f"{path}.up"], stored.scale)
        for path in paths
    }


@torch.no_grad()
def put_in_policy(adapter: Adapter, policy: Policy) -> None:
    """For the padded decoder, which cannot mix adapters. The rest of the policy's is zero."""
    for path, own in policy.adapters["policy"].items():
        own.lora_A.zero_()
        own.lora_B.zero_()
        if weights := adapter.get(path):
            own.lora_A[: weights.rank].copy_(weights.lora_A)
            own.lora_B[:, : weights.rank].copy_(weights.lora_B * (weights.scale / own.scale))
