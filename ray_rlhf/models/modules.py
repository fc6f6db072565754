"""Finding a model's decoder blocks and their linear layers, whatever its architecture."""

from collections.abc import Iterator
from typing import Any

import transformers as hf
from torch import Tensor, nn

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.peft import unloadable
from ray_rlhf.core.internals.transformers import float32_module_names
from ray_rlhf.models.tracing import is_linear as is_linear
from ray_rlhf.models.tracing import trace

UNLOADABLE = "PEFT cannot load an adapter on it"


class Branch(dict[str, nn.Module]):
    """Decoder blocks, by their names in `model`."""

    def __init__(self, model: hf.PreTrainedModel, blocks: dict[str, nn.Module]) -> None:
        super().__init__(blocks)
        self.model = model


def decoder_blocks(model: hf.PreTrainedModel) -> nn.ModuleList:
    """The list of modules that holds most of the weights that decode text."""
    if (name := trace(model).blocks) is None:
        raise InputError(f"{type(model).__name__} has no list of decoder blocks")
    return model.get_submodule(name)


def branch_blocks(model: hf.PreTrainedModel, unfrozen: int) -> Branch:
    """The top `unfrozen` blocks (-1: all)."""
    blocks = decoder_blocks(model)
    if unfrozen > len(blocks):
        raise InputError(
            f"model.num_layers_unfrozen is {unfrozen}, but {model.name_or_path} has only "
            f"{len(blocks)} decoder blocks"
        )
    top = set(blocks if unfrozen == -1 else blocks[len(blocks) - unfrozen :])
    return Branch(model, {name: module for name, module in model.named_modules() if module in top})


def target_layers(branch: Branch, targets: str | list[str]) -> list[str]:
    """Full names of the branch's adaptable layers in a group, or ending in one of some names.

    A group leaves out what PEFT cannot load. A name does not, so that a stored run can resume.
    """
    groups = {
        name: group for prefix, block in branch.items() for name, group in _linears(block, prefix)
    }
    reasons = left_alone(branch.model)
    matched: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        if isinstance(targets, str):
            found = [name for name, group in groups.items() if target in ("all", group)]
            reasons |= dict.fromkeys(unloadable(branch.model, found), UNLOADABLE)
        else:
            found = [name for name in groups if f".{name}".endswith(f".{target}")]
        if not found:
            known = dict.fromkeys(name.rpartition(".")[2] for name in groups if name not in reasons)
            raise InputError(
                f"lora.targets: '{target}' matches no linear layer of the unfrozen blocks, "
                f"which have {', '.join(known) or 'none'}"
            )
        if all(name in reasons for name in found):
            raise InputError(
                f"lora.targets: '{target}' matches {found[0]}, which cannot be adapted, as "
                f"{reasons[found[0]]}"
            )
        matched.update(found)
    return [name for name in groups if name in matched and name not in reasons]


def left_alone(model: hf.PreTrainedModel) -> dict[str, str]:
    """The modules that are neither adapted nor quantised, each with the reason."""
    found = trace(model)
    return (
        dict.fromkeys(found.idle, "text never passes through it")
        | dict.fromkeys(found.read, "the model reads its weight directly")
        | dict.fromkeys(found.special, "it does more than multiply by its weight")
    )


def unused_modules(model: hf.PreTrainedModel) -> dict[str, nn.Module]:
    """The outermost modules with weights that text never uses, such as a vision tower.

    None is inside the decoder's blocks, where a longer text might still reach it.
    """
    found = trace(model)
    return {
        name: module
        for name, module in model.named_modules()
        if name in found.idle and name.rpartition(".")[0] not in found.idle
        if not name.startswith(f"{found.blocks}.") and list(module.parameters())
    }


def own_name(model: hf.PreTrainedModel, name: str) -> str:
    """A multimodal model's name for a module or tensor that its text-only class calls `name`."""
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return name
    decoder, head = (trace(model).blocks or "").rpartition(".")[0], model.get_output_embeddings()
    children = dict(model.get_submodule(decoder).named_children())
    first, _, rest = name.partition(".")
    if first == "model" and rest.partition(".")[0] in children:
        return f"{decoder}.{rest}"
    if first == "lm_head" and head is not None:
        return (
            next(own for own, module in model.named_modules() if module is head)
            + name[len(first) :]
        )
    return name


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
    precise, reasons = float32_module_names(model), left_alone(model)
    return {
        name: layer
        for name, layer in model.named_modules()
        if is_linear(layer) and layer not in spared and not precise & set(name.split("."))
        if name not in reasons
    }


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
