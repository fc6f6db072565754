"""transformers' private APIs."""

import transformers as hf
from transformers.utils import cached_file


def attention_implementation(config: hf.PretrainedConfig) -> str:
    return config._attn_implementation


def set_attention_implementation(config: hf.PretrainedConfig, name: str) -> None:
    """Unlike the model's public setter, this does not warn or refuse; our probe decides."""
    config._attn_implementation = name


def float32_module_names(model: hf.PreTrainedModel) -> set[str]:
    """The modules that the model wants in full precision."""
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def has_file(model: str, name: str, subfolder: str) -> bool:
    """Whether a model's folder or hub repository has the file. It is downloaded if so."""
    options = {"subfolder": subfolder, "_raise_exceptions_for_missing_entries": False}
    return cached_file(model, name, **options) is not None
