"""What plain transformers and PEFT compute, for `doctor` to compare with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import hardware
from ray_rlhf.core.records import Sample
from ray_rlhf.core.storage import local_path
from ray_rlhf.models.loading.base import merged_base
from ray_rlhf.models.loading.classes import config_and_class
from ray_rlhf.models.loading.lazy import read

_HEAD_ROWS = 4096  # that are in float32 at a time


def plain_model(settings: ModelSettings, dtype: torch.dtype, adapter: Path) -> Any:
    """PEFT's model with this adapter. A quantised base has the weights that it unpacks."""
    name, trusted = settings.name, settings.trust_remote_code
    auto_class = config_and_class(name, trusted, "language model")[1]
    model = auto_class.from_pretrained(
        local_path(name), dtype=dtype, trust_remote_code=trusted, use_safetensors=True
    )
    if settings.quantization != "none":
        unpacked = merged_base(settings).model.state_dict()
        model.load_state_dict({key: read(tensor) for key, tensor in unpacked.items()})
    if dtype != torch.float32 and type(head := model.get_output_embeddings()) is nn.Linear:
        head.register_forward_hook(_unrounded)
    adapted = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    return adapted.to(hardware.device()).eval()


def plain_adapter(plain: Any, layers: Iterable[str]) -> list[Tensor]:
    """LoRA's A and B of each of these layers."""
    modules = map(plain.get_base_model().get_submodule, layers)
    return [part.default.weight for module in modules for part in (module.lora_A, module.lora_B)]


def plain_logprobs(plain: Any, samples: list[Sample]) -> Tensor:
    """One sample at a time, with no padding and no cache."""
    found, device = [], hardware.device()
    for sample in samples:
        prompt = torch.tensor([sample.prompt.ids]).to(device)
        response = torch.tensor([sample.response.ids]).to(device)
        if plain.config.is_encoder_decoder:
            logits = plain(input_ids=prompt, labels=response).logits[0]
        else:
            ids = torch.cat([prompt, response[:, :-1]], 1)
            logits = plain(input_ids=ids, use_cache=False).logits[0, prompt.shape[1] - 1 :]
        found.append(logits.float().log_softmax(1).gather(1, response.T)[:, 0])
    return torch.cat(found)


def _unrounded(head: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
    """The logits in float32. Rounding Pythia's to bfloat16 would hide any fault of ours."""
    assert isinstance(head, nn.Linear)
    with torch.no_grad():
        parts = [args[0].float() @ rows.float().T for rows in head.weight.split(_HEAD_ROWS)]
        exact = torch.cat(parts, -1) + (0 if head.bias is None else head.bias)
    return exact + (logits - logits.detach())
