"""Our entry in transformers' attention registry.

Every other layer of a model works token by token. So by replacing attention, we can run the model
on packed rows that have no padding, or decode from our own KV cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "ray_rlhf_sdpa"
LOWEST_SCORE = -1e30


class Layer(NamedTuple):
    """What the probe found out about one attention module."""

    number: int
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    window: int | None  # a query sees this many tokens, its own included


# Queries, keys and values, each [rows, heads, positions, width], and the scale of the scores
# -> [rows, positions, heads, width]
Attend = Callable[[Layer, Tensor, Tensor, Tensor, float], Tensor]


def _attention(
    module: nn.Module,
    *tensors: Any,
    attend: Attend | None = None,
    observe: Callable[..., None] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`observe` is shown the module, with its queries, keys, values and mask."""
    if observe:
        observe(module, *tensors)
    if attend is None:
        return sdpa_attention_forward(module, *tensors, **options)
    query, key, value = tensors[:3]
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer: Any = module.probed_layer
    return attend(layer, query, key, value, scale), None


hf.AttentionInterface.register(IMPLEMENTATION, _attention)
hf.AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def inputs_with_attention(attend: Attend, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """A model's inputs. Given a mask of four dimensions, it builds none of its own."""
    unused = ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
    return dict(input_ids=ids, position_ids=positions, attention_mask=unused, attend=attend)


def shifted_scores(
    query: Tensor, key: Tensor, bias: Tensor, scale: float, top: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention scores [batch, queries, keys] less each query's highest, and that highest.

    Some models' scores are in the thousands, where bfloat16 steps by 8. So the product is taken a
    second time, with the highest taken off before it is rounded. Pass `top` if it is known.
    """
    if query.dtype == torch.float16:  # Pythia's scores overflow it
        scores, top = shifted_scores(query.float(), key.float(), bias.float(), scale, top)
        return scores.half(), top
    if top is None:
        scores = torch.baddbmm(bias, query, key.mT, alpha=scale)
        top = scores.amax(2, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)
        if scores.dtype == torch.float32:
            return scores.sub_(top), top
    return (bias - top).baddbmm_(query, key.mT, alpha=scale), top
