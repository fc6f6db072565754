"""Adapters on disk, in PEFT's format."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from ray_rlhf.config.model import LoraSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.transformers import has_file
from ray_rlhf.core.storage import PUBLISHED_START, local_path
from ray_rlhf.core.tensor_files import safetensors_pieces
from ray_rlhf.models.experts import expert_matrices, expert_weights
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import (
    head_modules,
    is_linear,
    left_alone,
    own_name,
    vocabulary_tensors,
    widths,
)
from ray_rlhf.models.tracing import trace
from ray_rlhf.store.finished import HEADS
from ray_rlhf.store.pretrained import CONFIG, WEIGHTS, adapter_folder, loading

_PREFIX = "base_model.model."
# With these options an adapter is more than a sum of low-rank updates to the original base.
_VARIANTS = ("use_dora", "alora_invocation_tokens", "layer_replication")
_MERGE_IT = "merge it into its base with PEFT and give the result as model.name"
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class StoredAdapter:
    """The tensors of an adapter's folder."""

    lora_weights: dict[str, LoraWeights] = field(default_factory=dict)  # by layer
    head: dict[str, Tensor] = field(default_factory=dict)  # a reward model's, or a critic's
    # The full matrices, if it changes them.
    embeddings: dict[str, Tensor] = field(default_factory=dict)
    unties: bool = False  # its input and output embeddings differ, even if the base ties them
    # Its LoRA on the embeddings or the output head, by the name of the matrix.
    embedding_lora: dict[str, LoraWeights] = field(default_factory=dict)


def published_start(name: str, revision: str | None) -> str | None:
    """The adapter that a published LoftQ model comes with, and is incomplete without."""
    model = local_path(name)
    with loading("the model", name):
        if has_file(model, CONFIG, PUBLISHED_START, revision):
            weights = cached_file(model, WEIGHTS, subfolder=PUBLISHED_START, revision=revision)
            return str(Path(weights).parent)
    return None


def base_of(folder: Path) -> str:
    with loading("the adapter", str(folder)):
        return json.loads((folder / CONFIG).read_bytes())["base_model_name_or_path"]


def read_adapter(
    source: str, model: hf.PreTrainedModel, revision: str | None = None
) -> StoredAdapter:
    """A LoRA adapter, checked against the shapes of `model`, which may be a skeleton."""
    folder = adapter_folder(source, revision)
    with loading("the adapter", str(folder)):
        config = json.loads((folder / CONFIG).read_bytes())
        stored = load_file(folder / WEIGHTS)
        heads = load_file(folder / HEADS) if (folder / HEADS).exists() else {}
    if folder.name == PUBLISHED_START:  # its base has been rewritten already
        config.pop("init_lora_weights", None)
    _check_plain_lora(source, config)
    tensors = {key.removeprefix(_PREFIX): tensor.float() for key, tensor in stored.items()}
    experts = take_experts(tensors, config.get("target_parameters") or (), model, source)
    # After tokens were added, PEFT also stores a copied matrix under its wrapper's two names.
    tensors = {
        own_name(model, key.replace(".base_layer.", ".")): tensor
        for key, tensor in tensors.items()
        if ".original_module." not in key and ".modules_to_save." not in key
    }
    alphas = config.get("alpha_pattern") or {}
    config["alpha_pattern"] = {own_name(model, key): alpha for key, alpha in alphas.items()}
    own = vocabulary_tensors(model, aliases=True)
    embedding_lora = _take_embedding_lora(tensors, own, config)
    layers, traced = dict(model.named_modules()), trace(model)

    lora_weights = {
        path: LoraWeights(lora_A, lora_B, _scale(config, path, lora_B.shape[-1]))
        for path, (lora_A, lora_B) in experts.items()
    }
    for key in [key for key in tensors if key.endswith(".lora_A.weight")]:
        path = key.removesuffix(".lora_A.weight")
        lora_A, lora_B = tensors.pop(key), tensors.pop(f"{path}.lora_B.weight")
        shape = (lora_A.shape[1], lora_B.shape[0])
        if path not in layers or not is_linear(layers[path]) or widths(layers[path]) != shape:
            raise InputError(
                f"the adapter {source} does not fit {model.name_or_path}, which has no linear "
                f"layer {path} of {shape[0]} inputs and {shape[1]} outputs"
            )
        if path not in traced.special and path not in traced.bypassed:
            lora_weights[path] = LoraWeights(lora_A, lora_B, _scale(config, path, len(lora_A)))
        elif lora_B.any():
            raise InputError(
                f"the adapter {source} changes {path}, which cannot be adapted, as "
                f"{left_alone(model)[path]}; {_MERGE_IT}"
            )

    tokens = len(model.get_input_embeddings().weight)
    embeddings = {key: tensors.pop(key) for key in own.keys() & tensors.keys()}
    head = ("score.", *(f"{name}." for name in head_modules(model)))
    for key, tensor in tensors.items():
        # A classifier has none, so it is ignored.
        output_head = not model.can_generate() and len(tensor) >= tokens
        if not key.startswith(head) and not output_head:
            raise InputError(f"the adapter {source} holds more than linear LoRA, such as {key}")
    copied = tuple(f"{name}.weight" for name in config.get("modules_to_save") or ())
    unties = bool(embedding_lora) or any(key.endswith(copied) for key in embeddings)
    if config.get("ensure_weight_tying"):
        if embedding_lora:
            raise InputError(f"the adapter {source} has LoRA on tied embeddings; {_MERGE_IT}")
        unties = False
    if unties:  # PEFT loads any other stored matrix into the base, where it stays tied
        shared = {
            own[key]: embedding for key, embedding in embeddings.items() if not key.endswith(copied)
        }
        embeddings = {
            key: shared[source_key] for key, source_key in own.items() if source_key in shared
        } | embeddings
    return StoredAdapter(lora_weights, heads | tensors, embeddings, unties, embedding_lora)


def _take_embedding_lora(
    tensors: dict[str, Tensor], matrices: Iterable[str], config: dict[str, Any]
) -> dict[str, LoraWeights]:
    """Remove the LoRA weights of the matrices from `tensors`. B @ A is [vocabulary, width]."""
    found = {}
    for name in matrices:
        path = name.removesuffix(".weight")
        if name.endswith(".weight") and f"{path}.lora_A.weight" in tensors:
            lora_A, lora_B = (tensors.pop(f"{path}.lora_{part}.weight") for part in "AB")
        elif f"{path}.lora_embedding_A" in tensors:
            lora_B, lora_A = (tensors.pop(f"{path}.lora_embedding_{part}").T for part in "AB")
        else:
            continue
        found[name] = LoraWeights(lora_A, lora_B, _scale(config, path, rank=len(lora_A)))
    return found


def write_adapter(
    folder: Path,
    model: hf.PreTrainedModel,
    lora: LoraSettings,
    parts: list[dict[str, LoraWeights]],
    whole: dict[str, Tensor],
    base_name: str,
    untied: bool = False,
    revision: str | None = None,
) -> None:
    """Write the `parts` as one adapter, by concatenating their ranks.

    The tensors in `whole` replace the base's own when it is loaded. With `untied`, PEFT gives each
    embedding matrix among them a module of its own.
    """
    import peft  # slow to import, and only needed at the end of a run

    paths = dict.fromkeys(path for part in parts for path in part)
    adapter = {path: _concatenate([part[path] for part in parts if path in part]) for path in paths}
    sizes: dict[str, Any]
    if all((one.rank, one.scale) == (lora.rank, lora.scale) for one in adapter.values()):
        sizes = dict(r=lora.rank, lora_alpha=lora.alpha, use_rslora=lora.scaling == "rsqrt")
    else:
        own = {
            path: (weights.rank, weights.scale * weights.rank) for path, weights in adapter.items()
        }
        rank, alpha = max(own.values())
        sizes = dict(
            r=rank,
            lora_alpha=alpha,
            rank_pattern={path: other for path, (other, _) in own.items() if other != rank},
            alpha_pattern={path: other for path, (_, other) in own.items() if other != alpha},
        )
    matrices = (name for name in vocabulary_tensors(model) if untied and name in whole)
    copied = dict.fromkeys(name.rpartition(".")[0] for name in matrices)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    linears = [path for path, weights in adapter.items() if not weights.for_experts]
    peft.LoraConfig(
        task_type=task if model.can_generate() else "SEQ_CLS",
        base_model_name_or_path=base_name,
        revision=revision,
        target_modules=linears,
        target_parameters=[path for path, weights in adapter.items() if weights.for_experts]
        or None,
        modules_to_save=[*head_modules(model), *copied] or None,
        fan_in_fan_out=any(isinstance(module, hf.Conv1D) for module in model.modules()),
        inference_mode=True,
        **sizes,
    ).save_pretrained(str(folder))
    tensors = whole | stored_experts(model, adapter)
    for path in linears:
        tensors[f"{path}.lora_A.weight"] = adapter[path].lora_A
        tensors[f"{path}.lora_B.weight"] = adapter[path].lora_B
    write_tensors(folder / WEIGHTS, {_PREFIX + name: tensor for name, tensor in tensors.items()})


def write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    with path.open("wb") as file:
        file.writelines(safetensors_pieces(tensors))


def _concatenate(parts: list[LoraWeights]) -> LoraWeights:
    if len(parts) == 1:
        return parts[0]
    lora_A = torch.cat([part.lora_A.float() for part in parts], dim=-2)
    lora_B = torch.cat([part.lora_B.float() * part.scale for part in parts], dim=-1)
    return LoraWeights(lora_A.detach(), lora_B.detach(), scale=1.0)


def _scale(config: dict[str, Any], path: str, rank: int) -> float:
    patterns = config["alpha_pattern"].items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
    alpha = next(matching, config["lora_alpha"])
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _check_plain_lora(source: str, config: dict[str, Any]) -> None:
    unsupported = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type") != "LORA":
        unsupported.append(f"peft_type {config.get('peft_type')}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        unsupported.append(f"init_lora_weights {config['init_lora_weights']}")
    if unsupported:
        raise InputError(f"the adapter {source} is not plain LoRA ({unsupported[0]}); {_MERGE_IT}")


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
