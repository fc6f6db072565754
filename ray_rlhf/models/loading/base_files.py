"""Saving a trained model with its base's own files, so that whatever loads the base loads it.

transformers renames and moves the keys of a config that it saves, such as `rope_theta`. Other
programs, and its own earlier releases, then silently use their defaults.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers as hf

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.models.loading.classes import read_config
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.store.model_files import LICENCE_FILES, PROCESSOR_FILES, ModelFiles, editing
from ray_rlhf.text.tokenizer_files import save_tokenizer

_DTYPES = ("torch_dtype", "dtype")  # every release reads the first
_GENERATION = "generation_config.json"


def save_like_base(
    model: hf.PreTrainedModel,
    tokenizer: hf.PreTrainedTokenizerBase,
    base: ModelSettings,
    folder: Path,
    leave_out: Collection[str] = (),
) -> None:
    """Write the weights, and the base's other files with only the changes that the run made."""
    save_model(model, folder, leave_out)
    files = ModelFiles(base.name, base.revision)
    files.copy([*PROCESSOR_FILES, *LICENCE_FILES], folder)
    save_tokenizer(tokenizer, base, folder)

    original = read_config(base.name, base.trust_remote_code, base.revision)
    if type(original) is type(model.config):  # or else the model is only the base's text part
        files.copy(["config.json"], folder)
        with editing(folder / "config.json") as stored:
            _apply_changes(stored, original, model.config)
            dtype = str(model.dtype).removeprefix("torch.")
            stored.setdefault("dtype" if "dtype" in stored else "torch_dtype", dtype)
            _set_dtype(stored, dtype)
    if model.can_generate():
        files.copy([_GENERATION], folder)
        with editing(folder / _GENERATION) as stored:
            _set_tokens(stored, model.generation_config)


def _apply_changes(
    stored: dict[str, Any], original: hf.PretrainedConfig, config: hf.PretrainedConfig
) -> None:
    """Make in `stored`, which was read as `original`, the changes that led to `config`."""
    before, after = original.to_dict(), config.to_dict()
    for key in before.keys() - after.keys():
        stored.pop(key, None)
    for key, value in after.items():
        if isinstance(part := getattr(original, key, None), hf.PretrainedConfig):
            # An older file has the text model's keys at its top level.
            _apply_changes(stored.get(key) or stored, part, getattr(config, key))
        elif value != before.get(key) and key not in _DTYPES and not key.startswith("_"):
            stored[key] = value
    if "num_labels" in stored:  # which the library derives, and so does not list
        stored["num_labels"] = config.num_labels


def _set_dtype(stored: dict[str, Any], dtype: str) -> None:
    for key, value in stored.items():
        if key in _DTYPES:
            stored[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            _set_dtype(value, dtype)


def _set_tokens(stored: dict[str, Any], generation: hf.GenerationConfig) -> None:
    def ids(value: int | list[int] | None) -> set[int | None]:
        return set(value) if isinstance(value, list) else {value}

    for key in ("eos_token_id", "pad_token_id"):
        if ids(stored.get(key)) != ids(value := getattr(generation, key)):
            stored[key] = value
            stored.pop("_from_model_config", None)  # or transformers 4 may derive them again
