"""transformers' private APIs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers as hf
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.integrations import moe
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


@contextmanager
def opening_weights_with(open_file: Callable[..., Any]) -> Iterator[None]:
    """In the block, `from_pretrained` calls this in place of safetensors' `safe_open`."""
    names = vars(modeling_utils)
    usual, names["safe_open"] = names["safe_open"], open_file
    try:
        yield
    finally:
        names["safe_open"] = usual


def tensors_as_stored(model: hf.PreTrainedModel, leave_out: Any = ()) -> dict[str, Tensor]:
    """What `save_pretrained` would write: tied tensors once, and all in the checkpoint's form."""
    tensors, tied = model.state_dict(keep_vars=True), model.all_tied_weights_keys
    skipped = {*leave_out, *(model._keys_to_ignore_on_save or ())}
    skipped |= {name for name, source in tied.items() if tensors.get(name) is tensors.get(source)}
    kept = {name: tensor.detach() for name, tensor in tensors.items() if name not in skipped}
    return core_model_loading.revert_weight_conversion(model, kept)


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module follows transformers' interface for a mixture's experts."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def grouped_mm(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix, by torch's kernel where the device has one."""
    return moe._grouped_mm(x, matrices, ends)


def activate(experts: Any, x: Tensor) -> Tensor:
    """What fused experts do between their two projections."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def finish_experts(experts: Any, y: Tensor, chosen: Tensor) -> Tensor:
    """What they do after the second."""
    normed = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(y, chosen) if normed else y


def has_file(model: str, name: str, subfolder: str, revision: str | None = None) -> bool:
    """Whether a model's folder or hub repository has the file. It is downloaded if so."""
    options = {"subfolder": subfolder, "_raise_exceptions_for_missing_entries": False}
    return cached_file(model, name, revision=revision, **options) is not None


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
