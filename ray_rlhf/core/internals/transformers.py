"""transformers' private APIs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.cache_utils import LinearAttentionLayer
from transformers.integrations import moe
from transformers.utils import cached_file
from transformers.utils.chat_template_utils import render_jinja_template

StateKey = tuple[str, int]  # "conv" or "recurrent", and its number among the layer's


class StateLayer(LinearAttentionLayer):
    """A recurrent layer's cache that starts from `states`, and replaces them.

    transformers' own copies into its tensors, which a backward pass could not follow.
    """

    def __init__(self, states: dict[StateKey, Tensor], count: int) -> None:
        super().__init__(number_of_states=count)
        for (kind, number), tensor in states.items():
            getattr(self, f"{kind}_states")[number] = tensor
            self.has_previous_state[number] = True

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        size, before = conv_kernel_size or conv_states.shape[-1], self.conv_states[state_idx]
        if before is None:
            whole = nn.functional.pad(conv_states, (max(size - conv_states.shape[-1], 0), 0))
        else:
            whole = torch.cat([before, conv_states], -1)
        self.conv_states[state_idx], self.has_previous_state[state_idx] = whole[..., -size:], True
        return whole

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def layer_states(layer: Any) -> dict[StateKey, Tensor]:
    """The states that a recurrent layer's cache holds."""
    return {
        (kind, number): tensor
        for kind in ("conv", "recurrent")
        for number, tensor in getattr(layer, f"{kind}_states", {}).items()
        if tensor is not None
    }


def plain_version(function: Any) -> Callable[..., Any] | None:
    """transformers' PyTorch code, if it has put an installed package's kernel in its place."""
    function = type(function).forward if isinstance(function, nn.Module) else function
    if not (inspect.isfunction(function) and function.__closure__):
        return None
    known = inspect.getclosurevars(function).nonlocals
    if "func" in known:  # the `kernels` package wraps it once more
        return plain_version(known["func"])
    return known["torch_function"] if known.get("is_new_implementation") else None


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
