"""Loading and saving pretrained models: safetensors only, remote code on request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from ray_rlhf import hardware, heap
from ray_rlhf.errors import InputError, RunError, first_line
from ray_rlhf.importing import hide_module
from ray_rlhf.models import rope
from ray_rlhf.models.matmul import use_fast_matmuls
from ray_rlhf.models.quantization.weights import bitsandbytes
from ray_rlhf.storage import is_uri, local_path

Kind = Literal["language model", "reward model", "classifier"]
_building = threading.Lock()  # while it builds a model, transformers patches torch globally


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Report a failure to fetch or read `name` as bad input."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        known = is_uri(name) or Path(name).exists()
        where = "folder" if known else "no such folder, so taken as a hub id"
        raise InputError(f"cannot load {what} {name} ({where}): {first_line(error)}") from None


def read_config(name: str, trust_remote_code: bool) -> hf.PretrainedConfig:
    with loading("the model", name):
        return hf.AutoConfig.from_pretrained(local_path(name), trust_remote_code=trust_remote_code)


def classifier_config(name: str, trust_remote_code: bool) -> hf.PretrainedConfig:
    return _config_and_class(name, trust_remote_code, "classifier")[0]


def context_length(config: hf.PretrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_frozen(
    name: str, dtype: str, trust_remote_code: bool, kind: Kind
) -> tuple[hf.PreTrainedModel, list[str]]:
    """A frozen model in eval mode, and the names of the tensors that its checkpoint lacked."""
    config, auto_class = _config_and_class(name, trust_remote_code, kind)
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
    config, auto_class = _config_and_class(name, trust_remote_code, kind)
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


def _config_and_class(
    name: str, trust_remote_code: bool, kind: Kind
) -> tuple[hf.PretrainedConfig, Any]:
    config = read_config(name, trust_remote_code)
    if kind == "language model":
        seq2seq = config.is_encoder_decoder
        masked = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING
        if masked and not seq2seq and not getattr(config, "is_decoder", False):
            raise InputError(f"{name} is an encoder, which can serve only as a reward model")
        return config, hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM
    if kind == "reward model":
        if config.is_encoder_decoder:
            raise InputError(f"a reward model needs a decoder or an encoder, and {name} has both")
        config.num_labels, config.problem_type = 1, "regression"
    elif config.id2label == {0: "LABEL_0", 1: "LABEL_1"} and _stored_head_rows(name) == 1:
        config.num_labels = 1  # OpenRLHF's reward models do not say so in their config
    return config, hf.AutoModelForSequenceClassification


def _stored_head_rows(name: str) -> int | None:
    """The outputs of the checkpoint's `score` head, if it has one."""
    with loading("the model", name):
        folder = Path(local_path(name))
        if not folder.exists():
            folder = Path(snapshot_download(name, allow_patterns=["*.safetensors"]))
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                if "score.weight" in set(file.keys()):
                    return file.get_slice("score.weight").get_shape()[0]
    return None


def _is_bitsandbytes(config: hf.PretrainedConfig) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get(
        "quant_method"
    ) == "bitsandbytes"


def _fuse_activations(model: nn.Module) -> None:
    """transformers spells the tanh GELU out in eight operations; torch has it as one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
