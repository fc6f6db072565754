"""PEFT's private APIs."""

from torch import nn


def refuses_lora_on(model: nn.Module, layer_name: str) -> bool:
    """Whether PEFT refuses to load LoRA on this model's layers of this name, such as `out_proj`."""
    import peft  # slow to import
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, layer_name)
    except ValueError:
        return True
    return False
