"""Our entry in transformers' attention registry.

Every other layer of a model works token by token. So by replacing attention, we can run the model
on packed rows that have no padding, or decode from our own KV cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "ray_rlhf_sdpa"


class Layer(NamedTuple):
    """What the probe found out about one attention module."""

    number: int
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    window: int | None  # a query sees this many tokens, its own included


class TokenRun(NamedTuple):
    """Consecutive tokens of a packed row that belong to one sequence."""

    queries: int
    keys: np.ndarray  # the indices of the sequence's keys so far; the run's own are the last
    causal: bool = True  # if not, each of its tokens also sees the later ones


# Queries, keys and values, each [1, heads, tokens, width], and the scale of the scores
# -> [1, tokens, heads, width]
Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
Attend = Callable[[Layer, Tensor, Tensor, Tensor, float], Tensor]  # the same for any layer


class Attention(ABC):
    """The attention of one pass over a packed row of tokens."""

    @abstractmethod
    def kernel(self, layer: Layer, like: Tensor) -> Kernel:
        """For this layer, in the dtype and on the device of `like`."""

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        return self.kernel(layer, value)(query, key, value, scale)


def _attention(
    module: nn.Module,
    *tensors: Any,
    attend: Attend | None = None,
    attention_kernel: Kernel | None = None,
    observe: Callable[..., None] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A compiled block is given its `attention_kernel`, so that it never reads its own number.

    `observe` is shown the module, with its queries, keys, values and mask.
    """
    if observe:
        observe(module, *tensors)
    query, key, value = tensors[:3]
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if attention_kernel is not None:
        return attention_kernel(query, key, value, scale), None
    if attend is None:
        return sdpa_attention_forward(module, *tensors, **options)
    layer: Any = module.probed_layer
    return attend(layer, query, key, value, scale).contiguous(), None  # some models view it


hf.AttentionInterface.register(IMPLEMENTATION, _attention)
hf.AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def inputs_with_attention(attend: Attend, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """A model's inputs. Given a mask of four dimensions, it builds none of its own."""
    unused = ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
    return dict(input_ids=ids, position_ids=positions, attention_mask=unused, attend=attend)
