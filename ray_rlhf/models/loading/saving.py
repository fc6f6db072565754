"""Writing a run's result."""

from pathlib import Path

import torch
from torch import Tensor

from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.loading.base import merged_base
from ray_rlhf.models.loading.base_files import save_like_base
from ray_rlhf.models.loading.lazy import replace_tensors
from ray_rlhf.models.loading.pretrained import writing
from ray_rlhf.models.lora import files as lora_files
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import branch_blocks, target_layers, vocabulary_tensors, widths
from ray_rlhf.store.finished import HEADS


@writing("the result")
def save_result(trained: AdapterModel, folder: Path, base_name: str | None = None) -> None:
    """Write a PEFT adapter, or without LoRA a transformers model, with its tokenizer and heads.

    `base_name` is the base as the user named it, in case the learner loaded a copy.
    """
    spec, base, heads = trained.spec, trained.base, trained.heads()
    whole: dict[str, Tensor] = dict(heads) if spec.parts.score_head else {}
    if trained.added_rows:
        whole |= trained.added_rows.changed(trained.model)
    elif base.added or base.start.embeddings or base.start.unties:
        whole |= vocabulary_tensors(trained.model)

    if spec.lora:
        parts = [trained.adapters["start"], trained.adapters["policy"]]
        parts = parts if any(parts) else [_zero_adapter(trained)]
        name = base_name or spec.base.name
        revision = spec.base.revision if name == spec.base.name else None
        lora_files.write_adapter(
            folder, trained.model, spec.lora, parts, whole, name, base.start.unties, revision
        )
        base.tokenizer.save_pretrained(folder)
    else:
        plain = merged_base(spec.base, spec.parts.score_head, spec.seed).model
        named = trained.trainable.get("policy", {}) | whole
        new = {plain.get_parameter(name): tensor.detach() for name, tensor in named.items()}
        replace_tensors(plain, lambda own: new[own].to(own.dtype) if own in new else own)
        save_like_base(plain, base.tokenizer, spec.base, folder)
    if heads:
        lora_files.write_tensors(folder / HEADS, heads)


def _zero_adapter(trained: AdapterModel) -> dict[str, LoraWeights]:
    """PEFT cannot load an adapter with no LoRA weights, so a head alone is saved with zeros."""
    path = target_layers(branch_blocks(trained.model, 1), "all")[0]
    inputs, outputs = widths(trained.model.get_submodule(path))
    return {path: LoraWeights(torch.zeros(1, inputs), torch.zeros(outputs, 1), scale=1.0)}
