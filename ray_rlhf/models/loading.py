"""Loading pretrained models and their configs: safetensors only, remote code on request."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors import SafetensorError
from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import ModelSettings
from ray_rlhf.errors import InputError, first_line
from ray_rlhf.models.matmul import use_onednn


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Report a failure to fetch or read `name` as bad input."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        where = "folder" if Path(name).exists() else "no such folder, so taken as a hub id"
        raise InputError(f"cannot load {what} {name} ({where}): {first_line(error)}") from None


def read_config(name: str, trust_remote_code: bool) -> hf.PretrainedConfig:
    with loading("the model", name):
        return hf.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def context_length(config: hf.PretrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_frozen(
    auto_class: Any, name: str, dtype: str, trust_remote_code: bool
) -> hf.PreTrainedModel:
    """A model with no dropout and no gradients, all of whose weights were in the checkpoint."""
    with loading("the model", name):
        model, report = auto_class.from_pretrained(
            name,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not a complete {type(model).__name__}: it lacks {', '.join(missing[:3])}"
        )
    _fuse_activations(model)
    use_onednn(model)
    return model.eval().requires_grad_(False)


def load_base(settings: ModelSettings) -> hf.PreTrainedModel:
    config = read_config(settings.name, settings.trust_remote_code)
    return load_frozen(
        _language_model(config), settings.name, chosen(settings.dtype), settings.trust_remote_code
    )


def load_skeleton(settings: ModelSettings) -> hf.PreTrainedModel:
    """The base model's modules and shapes, without weights."""
    config = read_config(settings.name, settings.trust_remote_code)
    with loading("a language model from", settings.name), torch.device("meta"):
        return _language_model(config).from_config(
            config, trust_remote_code=settings.trust_remote_code
        )


def _language_model(config: hf.PretrainedConfig) -> Any:
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def _fuse_activations(model: nn.Module) -> None:
    """transformers spells the tanh GELU out in eight operations; torch has it as one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
