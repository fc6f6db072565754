"""Resuming a run whose release named its tensors differently, or adapted more layers."""

from ray_rlhf.errors import InputError
from ray_rlhf.internals.peft import unloadable
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.modules import UNLOADABLE, own_name
from ray_rlhf.runs.finished import is_run
from ray_rlhf.training.state import State


def migrate(state: State, model: AdapterModel) -> None:
    """Give a checkpoint's tensors the model's names, and the model the checkpoint's layers."""
    parts = [(key.rpartition("/"), tensor) for key, tensor in state.tensors.items()]
    state.tensors = {
        f"{kind}/{own_name(model.model, name)}": tensor for (kind, _, name), tensor in parts
    }
    for group in model.trainable.keys() & model.adapters.keys():
        model.add_stored_layers(group, state.get(f"weights/{group}"))


def peft_notes(model: AdapterModel) -> list[str]:
    """Warn if PEFT will not load the result. A new run may not name such a layer as a target."""
    config, start = model.config, model.adapters["start"]
    refused = sorted(unloadable(model.model, [*model.adapters.get("policy", ()), *start]))
    if not (config.lora and refused):
        return []
    for target in config.lora.targets if isinstance(config.lora.targets, list) else ():
        named = [path for path in refused if f".{path}".endswith(f".{target}")]
        if named and not (config.train.resume and is_run(config.output_dir)):
            raise InputError(
                f"lora.targets: '{target}' matches {named[0]}, which cannot be adapted, as "
                f"{UNLOADABLE}"
            )
    return [f"The result needs `export`: it adapts {refused[0]}, and {UNLOADABLE}"]
