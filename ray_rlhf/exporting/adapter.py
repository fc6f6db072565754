"""Exporting a run's adapter without its base."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from ray_rlhf.models.loading.base import Base
from ray_rlhf.models.loading.base_files import save_processor
from ray_rlhf.models.lora.files import write_tensors
from ray_rlhf.store.finished import Run
from ray_rlhf.store.model_files import LICENCE_FILES, ModelFiles, editing
from ray_rlhf.store.pretrained import CONFIG, WEIGHTS
from ray_rlhf.text.tokenizer_files import save_tokenizer


def save_adapter(run: Run, base: Base, base_name: str, dtype: torch.dtype, folder: Path) -> None:
    """A PEFT adapter with its tokenizer and processor. Any heads stay with the run."""
    shutil.copyfile(run.result / CONFIG, folder / CONFIG)
    with editing(folder / CONFIG) as config:
        config["base_model_name_or_path"] = base_name
    tensors = load_file(run.result / WEIGHTS)
    write_tensors(folder / WEIGHTS, {name: tensor.to(dtype) for name, tensor in tensors.items()})
    ModelFiles(run.model.name, run.model.revision).copy(LICENCE_FILES, folder)
    save_processor(run.model, folder)
    save_tokenizer(base.tokenizer, run.model, folder)
