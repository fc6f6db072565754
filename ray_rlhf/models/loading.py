"""Loading and saving pretrained models: safetensors only, remote code on request."""

import threading
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from ray_rlhf import hardware, heap
from ray_rlhf.errors import InputError, RunError
from ray_rlhf.importing import hide_module
from ray_rlhf.models import rope
from ray_rlhf.models.classes import Kind, config_and_class, loading
from ray_rlhf.models.matmul import use_fast_matmuls
from ray_rlhf.models.quantization.weights import bitsandbytes
from ray_rlhf.storage import local_path

_building = threading.Lock()  # while it builds a model, transformers patches torch globally


def load_frozen(
    name: str, dtype: str, trust_remote_code: bool, kind: Kind
) -> tuple[hf.PreTrainedModel, list[str]]:
    """A frozen model in eval mode, and the names of the tensors that its checkpoint lacked."""
    config, auto_class = config_and_class(name, trust_remote_code, kind)
    if stored_quantized := _is_bitsandbytes(config):
        bitsandbytes()
    with loading("the model", name), _building:
        model, report = auto_class.from_pretrained(
            local_path(name),
            config=config,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            device_map="cpu" if stored_quantized else None,
        )
    if stored_quantized:
        model = model.dequantize(getattr(torch, dtype))
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
    _fuse_activations(model)
    rope.separate_rows(model)
    use_fast_matmuls(model)
    if hardware.device().type == "cpu":
        heap.keep_freed()
    else:  # cuDNN plans anew for each shape, and has been wrong with few KV heads
        torch.backends.cuda.enable_cudnn_sdp(False)
    missing = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return model.eval().requires_grad_(False), sorted(missing)


def to_device(model: hf.PreTrainedModel) -> hf.PreTrainedModel:
    try:
        return model.to(hardware.device())
    except torch.OutOfMemoryError:
        raise RunError(
            f"the GPU has no room for the weights of {model.name_or_path}. Set model.quantization "
            "(or a reward's `quantization`) to nf4, or rollout.workers=0 so that sampler and "
            "learner share one copy; ray-rlhf plan shows what each worker needs"
        ) from None


def load_skeleton(name: str, trust_remote_code: bool, kind: Kind) -> hf.PreTrainedModel:
    """A model's modules and shapes, without weights."""
    config, auto_class = config_and_class(name, trust_remote_code, kind)
    with loading(f"a {kind} from", name), _building, torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=trust_remote_code)


def save_model(model: hf.PreTrainedModel, folder: Path | str, **options: Any) -> None:
    """transformers would import DeepSpeed to unwrap the model, which is slow and prints."""
    with _building, hide_module("deepspeed"):
        model.save_pretrained(folder, **options)


def refuse_incomplete(name: str, model: hf.PreTrainedModel, missing: list[str]) -> None:
    if missing:
        raise InputError(
            f"{name} is not a complete {type(model).__name__}: it lacks {', '.join(missing[:3])}"
        )


def _is_bitsandbytes(config: hf.PretrainedConfig) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get(
        "quant_method"
    ) == "bitsandbytes"


def _fuse_activations(model: nn.Module) -> None:
    """transformers spells the tanh GELU out in eight operations; torch has it as one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
