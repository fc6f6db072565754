"""One token for each row, as a function of tensors alone: the blocks, the head and the draw.

It never reads from the device, so a CUDA graph can hold it and torch.compile can trace it whole.
"""

from typing import NamedTuple

from torch import Tensor

from ray_rlhf.models import flash
from ray_rlhf.models.attention import attended_by
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.rollout.choice import Chooser
from ray_rlhf.rollout.kv_cache import KVCache, PageTable
from ray_rlhf.rollout.paged_attention import PagedAttention


class StepInputs(NamedTuple):
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [2, rows]: the page for each token's keys and values, and its place there
    uniforms: Tensor  # [rows]
    tables: dict[int, PageTable]  # by the number of each pool that is in use


class StepOutputs(NamedTuple):
    tokens: Tensor  # [rows]
    logprobs: Tensor  # [rows]
    trunk: Tensor  # [rows, width]
    logits: Tensor  # [rows, vocabulary]


class DecodeStep:
    def __init__(self, backbone: Backbone, cache: KVCache, chooser: Chooser) -> None:
        self.backbone, self.cache, self.chooser = backbone, cache, chooser
        # The kernel gives all the readers of a page the same keys, which a window does not.
        self.with_flash = [
            not layer.window and flash.serves(flash.paged, layer, cache.responses.like)
            for layer in backbone.layers
        ]

    def __call__(self, inputs: StepInputs, temperature: float) -> StepOutputs:
        pools = [(self.cache[number], table) for number, table in inputs.tables.items()]
        attend = PagedAttention(pools, inputs.positions, inputs.slots, self.with_flash)
        given = attended_by(attend, inputs.tokens[:, None], inputs.positions[:, None])
        logits, hidden, trunk = self.backbone.decode(**given)
        logits = self.chooser.guided(logits, hidden)
        return StepOutputs(*self.chooser(logits, inputs.uniforms, temperature), trunk, logits)
