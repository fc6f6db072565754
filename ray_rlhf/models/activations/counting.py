"""Counting what a model's blocks save and cache, by running them on the meta device."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
from ray_rlhf.models.experts import expert_weights, use_grouped_matmuls
from ray_rlhf.models.lora.layers import AdapterSwitch, add_lora, init_lora
from ray_rlhf.models.modules import branch_blocks, target_layers
from ray_rlhf.models.recurrent.fused import without_fused_kernels
from ray_rlhf.models.recurrent.mixers import find_mixers, state_bytes

logger = logging.getLogger(__name__)

_IMPLEMENTATION = "ray_rlhf_counting"
_TOKENS = 64  # and twice as many; the difference leaves out what does not grow with the tokens
_STATE_TOKENS = 8


class Saved(NamedTuple):
    """What one block saves. Keys and values are apart, since rows may share their other tokens."""

    token_bytes: float
    token_values: float
    key_bytes: float  # 0 for a block that has no attention from transformers' registry
    scan_bytes: float = 0  # the part of `token_bytes` that a recurrent layer saves

    def bytes_for(self, tokens: float, keys: float, padding: float) -> float:
        return tokens * self.token_bytes + keys * self.key_bytes + padding * self.scan_bytes


class HybridCache(NamedTuple):
    """What a sampler holds for a model with recurrent layers."""

    token_bytes: float  # the keys and values of its attention layers
    states: list[int]  # the bytes of each recurrent layer's, for one row
    mixers: list[str]  # the names of those layers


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


def count_hybrid_cache(skeleton: hf.PreTrainedModel, dtype: torch.dtype) -> HybridCache | None:
    """None if the model's cache has no recurrent layer, or its code needs real values to run."""
    with _counting(skeleton, "the recurrent states"), torch.no_grad():
        twin = _twin(skeleton, dtype)
        if mixers := find_mixers(twin, torch.ones(1, _STATE_TOKENS, dtype=torch.long)):
            names = {module: name for name, module in twin.named_modules()}
            return HybridCache(
                sum(getattr(module, "key_bytes", 0) for module in names),
                [state_bytes([mixer]) for mixer in mixers],
                [names[mixer.module] for mixer in mixers],
            )
    return None


def count_saved(
    skeleton: hf.PreTrainedModel,
    lora: LoraSettings | None,
    unfrozen: int,
    dtype: torch.dtype,
    mixers: Sequence[str] = (),
) -> list[Saved] | None:
    """For each trained block. None if the model's code needs real values to run."""
    with _counting(skeleton, "the activations"), torch.enable_grad():
        twin = _trainable_twin(skeleton, lora, unfrozen, dtype)
        blocks = list(branch_blocks(twin, unfrozen).values())
        scans = [twin.get_submodule(name) for name in mixers]
        short, long = (_count(twin, blocks, scans, tokens) for tokens in (_TOKENS, 2 * _TOKENS))
        return [
            Saved(
                *((b - a) / _TOKENS for a, b in zip(short[kind], long[kind], strict=True))
            )._replace(key_bytes=long[kind].key_bytes)
            for kind in map(_kind, blocks)
        ]
    return None


@contextmanager
def _counting(skeleton: hf.PreTrainedModel, what: str) -> Iterator[None]:
    """On the meta device, and with transformers' own scans, which fused ones fall back to."""
    try:
        with without_fused_kernels(skeleton), torch.device("meta"):
            yield
    except Exception as error:  # a model's own code fails in many ways
        logger.info("%s cannot be counted: %s", what, first_line(error))


def _twin(skeleton: hf.PreTrainedModel, dtype: torch.dtype) -> hf.PreTrainedModel:
    twin = deepcopy(skeleton).to("meta", dtype).eval().requires_grad_(False)
    if attention_implementation(twin.config.get_text_config()) == "sdpa":
        set_attention_implementation(twin.config, _IMPLEMENTATION)
    use_grouped_matmuls(twin)  # transformers' own run on the meta device only in bfloat16
    return twin


def _trainable_twin(
    skeleton: hf.PreTrainedModel, lora: LoraSettings | None, unfrozen: int, dtype: torch.dtype
) -> hf.PreTrainedModel:
    twin = _twin(skeleton, dtype)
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
    twin: hf.PreTrainedModel, blocks: list[nn.Module], mixers: list[nn.Module], tokens: int
) -> dict[Hashable, Saved]:
    """What each kind of block saves for all the tokens, and the bytes of one key."""
    examples = {_kind(block): block for block in reversed(blocks)}
    found: dict[Hashable, Saved] = {}
    marks: list[int] = []  # the bytes that the block has saved before and after its mixer
    saved: dict[torch.UntypedStorage, int] = {}  # and the size of its values

    def pack(tensor: Tensor) -> None:
        saved[tensor.untyped_storage()] = tensor.itemsize

    def mark(*_: Any) -> None:
        marks.append(sum(storage.nbytes() for storage in saved))

    def leave(block: nn.Module, *_: Any) -> None:
        found[_kind(block)] = Saved(
            sum(storage.nbytes() for storage in saved),
            sum(storage.nbytes() / itemsize for storage, itemsize in saved.items()),
            sum(getattr(module, "key_bytes", 0) for module in block.modules()),
            sum(marks[1::2]) - sum(marks[::2]),
        )
        if len(found) == len(examples):
            raise _Counted

    def enter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Its input needs a gradient, as in every trained block but the lowest."""
        saved.clear()
        marks.clear()
        return (args[0].detach().requires_grad_(), *args[1:]) if args else args

    ids = torch.ones(1, tokens, dtype=torch.long)
    inputs = {"decoder_input_ids": ids} if twin.config.is_encoder_decoder else {}
    with ExitStack() as hooks, suppress(_Counted):
        for block in examples.values():
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave))
        for mixer in mixers:
            hooks.enter_context(mixer.register_forward_pre_hook(mark))
            hooks.enter_context(mixer.register_forward_hook(mark))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda _: ids))
        twin(input_ids=ids, **inputs, **{"use_cache": False} if twin.can_generate() else {})
    return found
