"""Bringing a lazily loaded model's weights to the device, one tensor at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import hardware, heap
from ray_rlhf.core.errors import RunError
from ray_rlhf.models.experts import as_layer, use_grouped_matmuls
from ray_rlhf.models.loading.classes import read_config
from ray_rlhf.models.loading.lazy import read, replace_tensors, stored_codes
from ray_rlhf.models.loading.sharding import BlockShards
from ray_rlhf.models.matmul import use_fast_matmuls
from ray_rlhf.models.modules import is_linear, quantizable, unused_modules
from ray_rlhf.models.quantization import weights as quantization
from ray_rlhf.models.quantization.formats import stored_format
from ray_rlhf.models.quantization.layers import install
from ray_rlhf.models.quantization.weights import QuantizedWeight
from ray_rlhf.models.tracing import trace


def is_streamed(settings: ModelSettings) -> bool:
    """Otherwise the process computes with the whole checkpoint as it lies in the host's memory."""
    if settings.quantization != "none" or hardware.device().type != "cpu":
        return True
    config = read_config(settings.name, settings.trust_remote_code, settings.revision)
    return stored_format(config, settings.name) is not None


def load_weights(
    model: hf.PreTrainedModel,
    settings: ModelSettings,
    shards: BlockShards | None = None,
    frozen: bool = True,
) -> None:
    """Quantise them as the settings say. With `shards`, read only this rank's matrices.

    A checkpoint's own codes are kept only if the blocks' weights stay `frozen`.
    """
    paths = _layers_to_quantize(model, settings, frozen)
    quantized = [model.get_submodule(path) for path in paths]
    for module in set(unused_modules(model).values()) - {model.get_input_embeddings()}:
        replace_tensors(module, quantization.placeholder)
    sharded = _matrices_by_block(model, shards.blocks) if shards else {}
    if hardware.device().type == "cpu":
        heap.keep_freed(frugal=bool(quantized or sharded))
    else:
        use_grouped_matmuls(model)
    with enough_room(model):
        for layer in quantized:
            _load_matrix(layer, "weight", settings, shards, sharded.pop((layer, "weight"), None))
        for (module, name), block in sharded.items():
            _load_matrix(module, name, None, shards, block)
        replace_tensors(model, lambda tensor: read(tensor).to(hardware.device()))
    for module in set(model.modules()).difference(quantized):
        use_fast_matmuls(module)


@contextmanager
def enough_room(model: hf.PreTrainedModel) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(
            f"the GPU has no room for the weights of {model.name_or_path}. Set model.quantization "
            "(or a reward's `quantization`) to nf4, or rollout.workers=0 so that sampler and "
            "learner share one copy; ray-rlhf plan shows what each worker needs"
        ) from None


def _layers_to_quantize(
    model: hf.PreTrainedModel, settings: ModelSettings, frozen: bool
) -> list[str]:
    experts = quantization.quantized_experts(model, settings)
    for path in experts:
        as_layer(model, path)
    if settings.quantization != "none":
        return [*quantizable(model), *experts]
    if not (frozen and any(map(stored_codes, model.parameters()))):
        return []
    return [path for path, layer in quantizable(model).items() if stored_codes(layer.weight)]


def _matrices_by_block(
    model: hf.PreTrainedModel, blocks: list[nn.Module]
) -> dict[tuple[nn.Module, str], int]:
    """The linear layers' and the experts' weights, apart from any that is used elsewhere too."""
    read_directly = {model.get_submodule(name) for name in trace(model).read}
    found = [
        (module, name, tensor, number)
        for number, block in enumerate(blocks)
        for module in block.modules()
        if module not in read_directly
        for name, tensor in module.named_parameters(recurse=False)
        if tensor.dim() == (2 if is_linear(module) else 3)
    ]
    uses = Counter(tensor for _, _, tensor, _ in found)
    return {(module, name): number for module, name, tensor, number in found if uses[tensor] == 1}


def _load_matrix(
    module: Any,
    name: str,
    settings: ModelSettings | None,
    shards: BlockShards | None,
    block: int | None,
) -> None:
    """It is quantised if there are `settings`, and sharded if it has a `block`."""
    stored: Tensor = getattr(module, name)
    elsewhere = shards is not None and block is not None and shards.next_owner != shards.rank
    weight: Any
    if settings and (codes := stored_codes(stored)):
        device = "meta" if elsewhere else hardware.device()
        weight = codes().map(lambda part: part.to(device, copy=True))
    else:
        empty = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        stored, transposed = empty if elsewhere else read(stored), isinstance(module, hf.Conv1D)
        matrix = (stored.T if transposed else stored).contiguous()
        weight = matrix.T if transposed else matrix
        if settings:
            weight = QuantizedWeight.of(matrix, settings, shapes_only=elsewhere)
    if shards and block is not None:
        weight = shards.add(block, weight)
    if settings:
        install(module, weight)
    else:
        setattr(module, name, nn.Parameter(weight, requires_grad=False))
