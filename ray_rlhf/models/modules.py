"""Finding a model's decoder blocks and their linear layers, whatever its architecture."""

from collections.abc import Iterator
from typing import Any

import transformers as hf
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf.errors import InputError
from ray_rlhf.internals.transformers import float32_module_names


def decoder_blocks(model: hf.PreTrainedModel) -> nn.ModuleList:
    """The list of modules that holds most of the decoder's weights."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of decoder blocks")
    return max(lists, key=count_parameters)


def branch_blocks(model: hf.PreTrainedModel, unfrozen: int) -> dict[str, nn.Module]:
    """The top `unfrozen` blocks (-1: all), by their names in the model."""
    blocks = decoder_blocks(model)
    if unfrozen > len(blocks):
        raise InputError(
            f"model.num_layers_unfrozen is {unfrozen}, but {model.name_or_path} has only "
            f"{len(blocks)} decoder blocks"
        )
    top = set(blocks if unfrozen == -1 else blocks[len(blocks) - unfrozen :])
    return {name: module for name, module in model.named_modules() if module in top}


def target_layers(branch: dict[str, nn.Module], targets: str | list[str]) -> list[str]:
    """Full names of the branch's linear layers in a group, or ending in one of some names."""
    groups = {
        name: group for prefix, block in branch.items() for name, group in _linears(block, prefix)
    }
    matched: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        if isinstance(targets, str):
            found = {name for name, group in groups.items() if target in ("all", group)}
        else:
            found = {name for name in groups if f".{name}".endswith(f".{target}")}
        if not found:
            known = dict.fromkeys(name.rpartition(".")[2] for name in groups)
            raise InputError(
                f"lora.targets: '{target}' matches no linear layer of the unfrozen blocks, "
                f"which have {', '.join(known) or 'none'}"
            )
        matched |= found
    return [name for name in groups if name in matched]


def head_modules(model: hf.PreTrainedModel) -> dict[str, nn.Module]:
    """The modules that a classifier has on top of its base model; none for a language model."""
    if model.can_generate():
        return {}
    modules = dict(model.named_children())
    if pooler := getattr(model.base_model, "pooler", None):  # which many checkpoints lack
        modules[f"{model.base_model_prefix}.pooler"] = pooler
    return {n: m for n, m in modules.items() if m is not model.base_model and count_parameters(m)}


def vocabulary_tensors(model: hf.PreTrainedModel, aliases: bool = False) -> dict[str, Tensor]:
    """The parameters that have a row for each token; with `aliases`, tied ones by every name."""
    modules = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    own = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    named = model.named_parameters(remove_duplicate=not aliases)
    return {name: parameter for name, parameter in named if parameter in own}


def quantizable(model: hf.PreTrainedModel) -> dict[str, Any]:
    """The linear layers to quantise. As in transformers, heads and float32 modules are left out."""
    heads = [model.get_output_embeddings(), *head_modules(model).values()]
    spared = {module for head in heads if head is not None for module in head.modules()}
    precise = float32_module_names(model)
    return {
        name: layer
        for name, layer in model.named_modules()
        if is_linear(layer) and layer not in spared and not precise & set(name.split("."))
        if type(layer).__name__.endswith(("Linear", "Conv1D"))  # a router does more than multiply
    }


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def widths(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's inputs and outputs."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    inputs, outputs = layer.get_parameter("weight").shape  # Conv1D stores the transpose
    return inputs, outputs


def matrix_of(layer: nn.Module) -> Tensor:
    """A linear layer's weight, as [outputs, inputs]."""
    weight = layer.get_parameter("weight")
    return weight if isinstance(layer, nn.Linear) else weight.T


def set_matrix(layer: nn.Module, matrix: Tensor) -> None:
    weight = matrix if isinstance(layer, nn.Linear) else matrix.T
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _linears(module: nn.Module, name: str, group: str = "mlp") -> Iterator[tuple[str, str]]:
    """A linear layer is `attention` if it sits anywhere inside an attention module."""
    if "attention" in type(module).__name__.lower():
        group = "attention"
    if is_linear(module):
        yield name, group
    for child_name, child in module.named_children():
        yield from _linears(child, f"{name}.{child_name}", group)
