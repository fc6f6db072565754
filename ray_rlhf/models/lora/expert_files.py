"""The adapters of a mixture's fused experts, in the form of PEFT's `target_parameters`.

PEFT joins the experts' ranks into one pair of matrices. It wraps the experts' module once for each
of its adapted parameters, so the names of all but the last have `.base_layer` in them.
"""

from collections.abc import Collection

from torch import Tensor, nn

from ray_rlhf.core.errors import InputError
from ray_rlhf.models.experts import expert_matrices, expert_weights
from ray_rlhf.models.lora.layers import LoraWeights


def stored_experts(model: nn.Module, adapter: dict[str, LoraWeights]) -> dict[str, Tensor]:
    """The adapter's weights for experts, by their names in the file."""
    tensors = {}
    for path, key in _keys(model, adapter).items():
        tensors[f"{key}.lora_A.weight"] = adapter[path].lora_A.flatten(0, 1)
        tensors[f"{key}.lora_B.weight"] = adapter[path].lora_B.permute(1, 2, 0).flatten(1)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def take_experts(
    tensors: dict[str, Tensor], targets: Collection[str], model: nn.Module, source: str
) -> dict[str, tuple[Tensor, Tensor]]:
    """Remove the weights for experts from a file's tensors, and return each path's A and B."""
    paths = {path for path in expert_weights(model) if _matches(path, targets)}
    for target in targets:
        if not any(_matches(path, [target]) for path in paths):
            raise InputError(
                f"the adapter {source} has target_parameters {target}, which names no fused "
                "experts; merge it into its base with PEFT and give the result as model.name"
            )
    found = {}
    for path, key in _keys(model, paths).items():
        count, outputs, inputs = expert_matrices(model, path).shape
        lora_A, lora_B = (tensors.pop(f"{key}.lora_{part}.weight", None) for part in "AB")
        if lora_A is None or lora_B is None or (len(lora_B), lora_A.shape[1]) != (outputs, inputs):
            raise InputError(
                f"the adapter {source} does not fit {path}, which has {count} experts of {inputs} "
                f"inputs and {outputs} outputs"
            )
        by_expert = lora_B.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()
        found[path] = lora_A.unflatten(0, (count, -1)), by_expert
    return found


def _matches(path: str, targets: Collection[str]) -> bool:
    return f".{path}".endswith(tuple(f".{target}" for target in targets))


def _keys(model: nn.Module, paths: Collection[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for path in (path for path in reversed(expert_weights(model)) if path in paths):
        key = path.rpartition(".")[0]
        keys[path] = f"{key}.base_layer" if key in keys.values() else key
    return dict(reversed(keys.items()))
