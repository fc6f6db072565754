"""One decode step of a layer's attention, over a KV cache of pages that a block table names."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ray_rlhf.kernels.self_check import SelfCheck

PAGE = 16  # tokens


class LayerSizes(Protocol):
    """The sizes of an attention layer."""

    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def key_width(self) -> int: ...
    @property
    def value_width(self) -> int: ...


def serves(layer: LayerSizes, like: Tensor) -> bool:
    """Whether the kernel works for this layer, in the dtype and on the device of `like`."""
    sizes = layer.heads, layer.kv_heads, layer.key_width, layer.value_width
    return like.is_cuda and check.passes(*sizes, like.dtype, like.device)


@torch.library.custom_op("ray_rlhf::paged_attention", mutates_args=("keys", "values"))
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    positions: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """Store each row's new key and value, and attend over the row's tokens up to the new one.

    `query`, `key` and `value` are [rows, heads or kv_heads, width], and the cache's `keys` and
    `values` are [kv_heads, pages, PAGE, width]. `table` lists each row's pages, and `positions`
    has each new token's position. With a `window` above 0, a row sees only that many tokens, its
    new one included. Slots and table entries that a row does not see may hold anything.
    Returns [rows, heads, value_width]. On a GPU, ask `serves` first.
    """
    rows = torch.arange(len(query), device=query.device)
    tokens = torch.arange(int(positions.max()) + 1, device=query.device)
    behind = positions[:, None] - tokens
    hidden = (behind < 0) | (behind >= (window or len(tokens)))
    pages = table[:, tokens // PAGE].masked_fill(hidden, 0)

    def stored_and_gathered(cache: Tensor, new: Tensor) -> Tensor:
        """[rows, kv_heads, tokens, width]"""
        cache[:, pages[rows, positions], positions % PAGE] = new.transpose(0, 1)
        seen = cache[:, pages, tokens % PAGE].transpose(0, 1)
        seen[rows, :, positions] = new  # padding rows overwrite each other's slot
        return seen.float().masked_fill_(hidden[:, None, :, None], 0)

    grouped = query.float().unflatten(1, (len(keys), -1))
    scores = scale * (grouped @ stored_and_gathered(keys, key).mT)
    weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(3)
    return (weights @ stored_and_gathered(values, value)).flatten(1, 2).to(query.dtype)


@paged_attention.register_fake
def _shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@paged_attention.register_kernel("cuda")
def _launch(*arguments: object) -> Tensor:
    from ray_rlhf.kernels import triton_attention

    return triton_attention.launch(*arguments)  # type: ignore[arg-type]


def compare_with_plain(
    kernel: Callable[..., Tensor],
    heads: int,
    kv_heads: int,
    key_width: int,
    value_width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows that are long enough to be split over programs, and a window that is not."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.tensor([0, PAGE, 19 * PAGE - 1])
    order = torch.randperm(22, generator=generator, dtype=torch.int32)
    table = torch.zeros(3, 32, dtype=torch.int32)
    table[0, :1], table[1, :2], table[2, :19] = order.split([1, 2, 19])
    shapes = [(3, heads, key_width), (3, kv_heads, key_width), (3, kv_heads, value_width)]
    shapes += [(kv_heads, len(order) * PAGE, width) for width in (key_width, value_width)]
    for window in 0, 21:
        drawn = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        here = [*drawn[:3], *(cache.unflatten(1, (-1, PAGE)) for cache in drawn[3:])]
        here += [table, positions]
        there = [tensor.to(device, copy=True) for tensor in here]
        options = window, key_width**-0.5
        yield kernel(*there, *options), paged_attention(*here, *options)
        yield from zip(there[3:5], here[3:5], strict=True)


check = SelfCheck("Triton kernel for paged attention", partial(compare_with_plain, paged_attention))
