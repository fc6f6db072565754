"""Merging an adapter into the weights of its base."""

from functools import partial

import torch
from torch import Tensor, nn

from ray_rlhf.models.experts import expert_matrices
from ray_rlhf.models.loading.lazy import set_parameter, transformed
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import matrix_of, set_matrix


def merge_lora(
    model: nn.Module, adapter: dict[str, LoraWeights], dtype: torch.dtype | None = None
) -> None:
    """Add an adapter permanently into a freshly loaded model's weights, which may be lazy.

    Each sum is taken in float32 and rounded once, to `dtype` or else to the weight's own.
    """
    for path, lora in adapter.items():
        layer = model.get_submodule(path.rpartition(".")[0] if lora.for_experts else path)
        matrix = expert_matrices(model, path) if lora.for_experts else matrix_of(layer)
        merged = transformed(matrix, partial(_plus, lora), dtype or matrix.dtype)
        if lora.for_experts:
            set_parameter(model, path, merged.mT.contiguous() if layer.is_transposed else merged)
        else:
            set_matrix(layer, merged)


def _plus(lora: LoraWeights, matrix: Tensor) -> Tensor:
    total = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    add = total.addmm_ if total.dim() == 2 else total.baddbmm_
    return add(lora.lora_B.to(total.device), lora.lora_A.to(total.device), alpha=lora.scale)
