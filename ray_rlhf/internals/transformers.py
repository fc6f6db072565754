"""transformers' private APIs."""

from typing import Any

import transformers as hf
from transformers.utils import cached_file
from transformers.utils.chat_template_utils import render_jinja_template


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


def render_with_generation_spans(
    tokenizer: hf.PreTrainedTokenizerBase, messages: list[dict[str, Any]], **arguments: Any
) -> tuple[str, list[tuple[int, int]]]:
    """Like `apply_chat_template`, with the characters in each `{% generation %}` block."""
    chosen = arguments.pop("chat_template", None)
    (text,), (spans,) = render_jinja_template(
        conversations=[messages],
        chat_template=tokenizer.get_chat_template(chosen, arguments.get("tools")),
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map | arguments,
    )
    return text, spans
