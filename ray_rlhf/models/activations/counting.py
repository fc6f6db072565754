"""Counting what a model's blocks save for the backward pass, by running them on the meta device."""

import logging
from collections.abc import Hashable
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.config.model import LoraSettings
from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.transformers import (
    attention_implementation,
    set_attention_implementation,
)
from ray_rlhf.models.experts import expert_weights
from ray_rlhf.models.lora.layers import AdapterSwitch, add_lora, init_lora
from ray_rlhf.models.modules import branch_blocks, target_layers

logger = logging.getLogger(__name__)

_IMPLEMENTATION = "ray_rlhf_counting"
_TOKENS = 64  # and twice as many; the difference leaves out what does not grow with the tokens


class Saved(NamedTuple):
    """What one block saves. Keys and values are apart, since rows may share their other tokens."""

    token_bytes: float
    token_values: float
    key_bytes: float  # 0 for a block that has no attention from transformers' registry

    def bytes_for(self, tokens: float, keys: float) -> float:
        return tokens * self.token_bytes + keys * self.key_bytes


class _Counted(Exception):
    """Ends the pass once each kind of block has run."""


class _Attention(torch.autograd.Function):
    """Saves what FlashAttention does, but for the keys and values."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, tokens, _ = query.shape
        output = value.new_empty(rows, tokens, heads, value.shape[-1])
        ctx.save_for_backward(query, output, query.new_empty(heads, tokens, dtype=torch.float32))
        return output


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    module.key_bytes = (key.nbytes + value.nbytes) / key.shape[2]
    return _Attention.apply(query, key, value), None


hf.AttentionInterface.register(_IMPLEMENTATION, _attention)


def count_saved(
    skeleton: hf.PreTrainedModel, lora: LoraSettings | None, unfrozen: int, dtype: torch.dtype
) -> list[Saved] | None:
    """For each trained block. None if the model's code needs real values to run."""
    try:
        with torch.device("meta"), torch.enable_grad():
            twin = _trainable_twin(skeleton, lora, unfrozen, dtype)
            blocks = list(branch_blocks(twin, unfrozen).values())
            short, long = (_count(twin, blocks, tokens) for tokens in (_TOKENS, 2 * _TOKENS))
        return [
            Saved(
                (long[kind][0] - short[kind][0]) / _TOKENS,
                (long[kind][1] - short[kind][1]) / _TOKENS,
                long[kind][2],
            )
            for kind in map(_kind, blocks)
        ]
    except Exception as error:  # a model's own code fails in many ways
        logger.info("the activations cannot be counted: %s", first_line(error))
        return None


def _trainable_twin(
    skeleton: hf.PreTrainedModel, lora: LoraSettings | None, unfrozen: int, dtype: torch.dtype
) -> hf.PreTrainedModel:
    twin = deepcopy(skeleton).to("meta", dtype).eval().requires_grad_(False)
    if attention_implementation(twin.config) == "sdpa":
        set_attention_implementation(twin.config, _IMPLEMENTATION)
    branch = branch_blocks(twin, unfrozen)
    if not lora:
        for block in branch.values():
            block.requires_grad_()
        return twin
    inside = tuple(f"{name}." for name in branch)
    experts = [
        path for path in expert_weights(twin) if lora.expert_rank and path.startswith(inside)
    ]
    adapter = {
        path: init_lora(twin, path, lora, torch.Generator(), path in experts).requires_grad_()
        for path in (*target_layers(branch, lora.targets), *experts)
    }
    add_lora(twin, AdapterSwitch(("policy",)), "policy", adapter)
    return twin


def _kind(block: nn.Module) -> Hashable:
    """Blocks with equal parameters save the same."""
    return tuple((name, tensor.shape) for name, tensor in block.named_parameters())


def _count(
    twin: hf.PreTrainedModel, blocks: list[nn.Module], tokens: int
) -> dict[Hashable, tuple[float, float, float]]:
    """For each kind of block: the bytes and the values that it saves, and the bytes of a key."""
    examples = {_kind(block): block for block in reversed(blocks)}
    found: dict[Hashable, tuple[float, float, float]] = {}
    saved: dict[torch.UntypedStorage, int] = {}  # and the size of its values

    def pack(tensor: Tensor) -> None:
        saved[tensor.untyped_storage()] = tensor.itemsize

    def leave(block: nn.Module, *_: Any) -> None:
        found[_kind(block)] = (
            sum(storage.nbytes() for storage in saved),
            sum(storage.nbytes() / itemsize for storage, itemsize in saved.items()),
            sum(getattr(module, "key_bytes", 0) for module in block.modules()),
        )
        if len(found) == len(examples):
            raise _Counted

    def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Its input needs a gradient, as in every trained block but the lowest."""
        saved.clear()
        return (args[0].detach().requires_grad_(), *args[1:]) if args else args

    ids = torch.ones(1, tokens, dtype=torch.long)
    inputs = {"decoder_input_ids": ids} if twin.config.is_encoder_decoder else {}
    with ExitStack() as hooks, suppress(_Counted):
        for block in examples.values():
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda _: ids))
        twin(input_ids=ids, **inputs, **{"use_cache": False} if twin.can_generate() else {})
    return found
