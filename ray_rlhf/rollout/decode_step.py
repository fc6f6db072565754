"""One token for each row, as a function of tensors alone: the blocks, the head and the draw.

It never reads from the device, so a CUDA graph can hold it and torch.compile can trace it whole.
"""

from typing import NamedTuple

from torch import Tensor

from ray_rlhf.models.attention import flash
from ray_rlhf.models.attention.registry import inputs_with_attention
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.rollout.kv_cache import KVCache, PageTable
from ray_rlhf.rollout.paged_attention import PagedAttention
from ray_rlhf.rollout.token_sampling import TokenSampler


class StepInputs(NamedTuple):
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [2, rows]: the page for each token's keys and values, and its offset there
    uniforms: Tensor  # [rows]
    tables: dict[int, PageTable]  # by the number of each pool that is in use


class StepOutputs(NamedTuple):
    tokens: Tensor  # [rows]
    logprobs: Tensor  # [rows]
    trunk: Tensor  # [rows, width]
    logits: Tensor  # [rows, vocabulary]


class DecodeStep:
    """Each row's last token goes in, and its next token comes out. It appends to the KV cache."""

    def __init__(self, backbone: Backbone, cache: KVCache, token_sampler: TokenSampler) -> None:
        self.backbone, self.cache, self.token_sampler = backbone, cache, token_sampler
        # The kernel shows all of a page's rows the same keys, which is wrong with a sliding window.
        self.with_flash = [
            not layer.window and flash.serves(flash.paged, layer, cache.responses.like)
            for layer in backbone.layers
        ]

    def __call__(self, inputs: StepInputs, temperature: float) -> StepOutputs:
        pools = [(self.cache[number], table) for number, table in inputs.tables.items()]
        attend = PagedAttention(pools, inputs.positions, inputs.slots, self.with_flash)
        given = inputs_with_attention(attend, inputs.tokens[:, None], inputs.positions[:, None])
        logits, hidden, trunk = self.backbone.decode(**given)
        logits = self.token_sampler.guided(logits, hidden)
        return StepOutputs(*self.token_sampler(logits, inputs.uniforms, temperature), trunk, logits)
