"""A mixture's fused experts, whose matrices transformers stacks in 3-D parameters.

To quantise or adapt one, we make it a layer of its own, which every token passes through with the
matrix of its expert.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ray_rlhf.core.internals import transformers as internals
from ray_rlhf.kernels.grouped_mm import grouped_mm


class GroupedLinear(nn.Module):
    """Takes tokens that are sorted by expert, and the index at which each expert's tokens end."""

    def __init__(self, weight: nn.Parameter, transposed: bool) -> None:
        super().__init__()
        self.weight, self.transposed = weight, transposed

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(x, self.weight if self.transposed else self.weight.mT, ends)


def expert_weights(model: nn.Module) -> list[str]:
    """The names of the stacked matrices. Each has the same name once it is a layer."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if internals.is_fused_experts(module)
        for name in _projections(module)
    ]


def has_other_experts(model: nn.Module) -> bool:
    """Whether it has fused experts with code of their own, which we leave as they are."""
    named = (module for module in model.modules() if "Expert" in type(module).__name__)
    return any(
        list(module.parameters(False)) and not internals.is_fused_experts(module)
        for module in named
    )


def expert_matrices(model: nn.Module, path: str) -> Tensor:
    """The stacked matrices of this name, as [experts, outputs, inputs]."""
    experts, name = _owner(model, path)
    stacked = getattr(experts, name)
    stacked = stacked if isinstance(stacked, Tensor) else stacked.weight
    return stacked.mT if experts.is_transposed else stacked


def as_layer(model: nn.Module, path: str) -> nn.Module:
    """The layer for the stacked matrices of this name. It is made on first use."""
    experts, name = _owner(model, path)
    if isinstance(getattr(experts, name), Tensor):
        for projection in _projections(experts):
            layer = GroupedLinear(getattr(experts, projection), experts.is_transposed)
            delattr(experts, projection)
            experts.add_module(projection, layer)
        experts.forward = MethodType(_forward, experts)
    return getattr(experts, name)


def use_grouped_matmuls(model: nn.Module) -> None:
    """Run all fused experts by our `grouped_mm`, since transformers' makes most GPUs synchronise.

    Their parameters keep their names.
    """
    for experts in filter(internals.is_fused_experts, model.modules()):
        experts.forward = MethodType(_forward, experts)


def _owner(model: nn.Module, path: str) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    return model.get_submodule(owner), name


def _projections(experts: Any) -> list[str]:
    """In the module's own order, which PEFT's names depend on."""
    parts = *experts.named_parameters(recurse=False), *experts.named_children()
    return [name for name, _ in parts if name in (_first(experts), "down_proj")]


def _first(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's weighted sum over its experts. The host reads nothing, for CUDA graphs."""
    chosen, order = top_k_index.flatten().sort(stable=True)
    every = torch.arange(experts.num_experts, device=chosen.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        stacked = getattr(experts, name)
        if isinstance(stacked, Tensor):
            y = grouped_mm(x, stacked if experts.is_transposed else stacked.mT, ends)
        else:
            y = stacked(x, ends)
        return y + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else y

    x = project(_first(experts), hidden_states[order // top_k_index.shape[1]])
    y = project("down_proj", internals.activate(experts, x))
    y = internals.finish_experts(experts, y, chosen)
    by_token = y[order.argsort()].unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
