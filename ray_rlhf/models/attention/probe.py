"""Finding out whether a model gives the same states with our attention as with its own."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import transformers as hf
from torch import Tensor

from ray_rlhf.internals.transformers import attention_implementation, set_attention_implementation
from ray_rlhf.models.attention.packed_batch import PackedBatch
from ray_rlhf.models.attention.registry import IMPLEMENTATION, Layer
from ray_rlhf.models.prefixes import Segment

_WINDOW = 2  # a short sliding window, so that rows of four tokens reach past it


def probe_attention(
    model: hf.PreTrainedModel, run: Callable[..., tuple[Tensor, Any]], blocks: int
) -> tuple[list[Layer], float]:
    """The model's attention layers, and the longest sequence that our attention can serve."""
    config, text = model.config, model.config.get_text_config()
    if config.is_encoder_decoder or attention_implementation(config) not in (
        "sdpa",
        IMPLEMENTATION,
    ):
        return [], 0
    if getattr(text, "attn_temperature_tuning", False):
        return [], 0  # it counts positions itself, and only long rows would show that
    window, modules = getattr(text, "sliding_window", None), []
    set_attention_implementation(config, IMPLEMENTATION)
    faults = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError
    with suppress(*faults), ExitStack() as undo:
        if window:
            text.sliding_window = _WINDOW
            undo.callback(setattr, text, "sliding_window", window)
        modules = _matching_modules(model, run)
    if not len(modules) == len(set(modules)) == blocks:
        set_attention_implementation(config, "sdpa")
        return [], 0
    for module in modules:
        if module.probed_layer.window:
            module.probed_layer = module.probed_layer._replace(window=window)
    layers = [module.probed_layer for module in modules]
    # Our attention has no chunks, and no window that the model's masks did not show.
    limits = [getattr(text, "attention_chunk_size", None)]
    limits += [] if any(layer.window for layer in layers) else [window]
    return layers, min(filter(None, limits), default=math.inf)


def _matching_modules(model: hf.PreTrainedModel, run: Callable[..., Any]) -> list[Any]:
    """The attention modules, each with its `probed_layer`; none if packed rows come out wrong."""
    modules: list[Any] = []

    def observe(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> None:
        slides = mask is not None and not mask[0, 0, -1, 0]
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        module.probed_layer = Layer(len(modules), *sizes, _WINDOW if slides else None)
        modules.append(module)

    # Equally many tokens either way, so that the products round alike.
    batch = PackedBatch([Segment(None, (1, 2, 3, 4)), Segment(None, (8, 7, 6, 5))], model.device)
    whole = run(input_ids=batch.ids.view(2, 4), use_cache=False, observe=observe)[0].float()
    masks: list[Tensor | None] = []
    found, _ = run(**batch.inputs(), use_cache=False, observe=lambda *seen: masks.append(seen[4]))
    if any(mask is not None and mask.numel() > 1 for mask in masks):
        return []  # it builds masks of its own, which may hide keys only in longer rows
    found = found.view_as(whole)
    rounding = 1e-3 if model.dtype.itemsize == 4 else 0.05
    batch.ids[0, :4] += 8  # a recurrence would carry this into the next row
    again = run(**batch.inputs(), use_cache=False)[0][0, 4:]
    close = (found - whole).norm() <= rounding * whole.norm()
    return modules if close and (again - found[1]).norm() <= 1e-4 * again.norm() else []
