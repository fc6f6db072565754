"""Merging an adapter into the weights of its base."""

from torch import nn

from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import matrix_of, set_matrix


def merge_lora(model: nn.Module, adapter: dict[str, LoraWeights]) -> None:
    """Add an adapter permanently into a freshly loaded model's weights."""
    for path, lora_weights in adapter.items():
        layer = model.get_submodule(path)
        matrix = matrix_of(layer)
        update = (lora_weights.scale * lora_weights.lora_B @ lora_weights.lora_A).to(matrix.device)
        set_matrix(layer, (matrix.float() + update).to(matrix.dtype))
