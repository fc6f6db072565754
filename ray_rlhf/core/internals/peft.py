"""PEFT's private APIs. PEFT is slow to import, so only the models that need it do so."""

import torch
import transformers as hf
from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping


def unloadable(model: hf.PreTrainedModel, layers: list[str]) -> set[str]:
    """The linear layers whose LoRA weights PEFT would refuse, or lose, on loading an adapter."""
    return _refused(model, layers) | _misnamed(model, layers)


def _refused(model: hf.PreTrainedModel, layers: list[str]) -> set[str]:
    """Such as Mamba's `out_proj`, which fused kernels bypass."""
    if not any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return set()
    import peft
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    config, found = peft.LoraConfig(), set()
    for name in layers:
        try:
            _check_lora_target_modules_mamba(config, model, name.rpartition(".")[2])
        except ValueError:
            found.add(name)
    return found


def _misnamed(model: hf.PreTrainedModel, layers: list[str]) -> set[str]:
    """PEFT applies the renamings for a model's checkpoints, and some match more than they mean."""
    if get_checkpoint_conversion_mapping(model.config.model_type) is None:
        return set()
    import peft
    from peft.utils import transformers_weight_conversion as conversion

    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in layers}
    converted = conversion.convert_peft_adapter_state_dict_for_transformers(
        model, peft.LoraConfig(), {key: torch.zeros(1, 1) for key in keys.values()}
    )
    return {name for name, key in keys.items() if key not in converted}
