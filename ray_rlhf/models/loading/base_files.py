"""Saving a trained model with its base's own files, so that whatever loads the base loads it.

transformers renames and moves the keys of a config that it saves, such as `rope_theta`. Other
programs, and its own earlier releases, then silently use their defaults.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers as hf

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.models.loading.classes import read_config
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.store.model_files import LICENCE_FILES, PROCESSOR_FILES, ModelFiles, editing
from ray_rlhf.text.processor import load_processor
from ray_rlhf.text.tokenizer_files import save_tokenizer

_DTYPES = ("torch_dtype", "dtype")  # every release reads the first
_GENERATION = "generation_config.json"
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_CLASS_KEYS = ("image_processor_type", "processor_class", "auto_map")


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
    files.copy(LICENCE_FILES, folder)
    save_processor(base, folder)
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


def save_processor(base: ModelSettings, folder: Path) -> None:
    """The base's files for its processor, with `model.processor` applied. Call it before
    `save_tokenizer`, which edits their chat template.
    """
    ModelFiles(base.name, base.revision).copy(PROCESSOR_FILES, folder)
    if not base.processor:
        return
    with suppress(InputError):  # a model that takes no images has trained without the options
        options = json.loads(load_processor(base).image_processor.to_json_string())
        # Each file may hold them, and releases differ in which one they read.
        with editing(folder / _PROCESSOR) as whole, editing(folder / _IMAGE_PROCESSOR) as own:
            for stored in filter(None, (own, whole.get("image_processor"))):
                classes = {key: stored[key] for key in _CLASS_KEYS if key in stored}
                stored.clear()  # an old key, such as `max_pixels`, would override a new `size`
                stored |= options | classes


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
