"""FlashAttention on a GPU, through torch's `varlen_attn`: for packed rows, and for a paged cache.

Each kernel is compared with plain attention before its first use. If it is missing, fails or
differs, the user is told, and attention goes by matrix products as it does on a CPU.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from ray_rlhf import notices
from ray_rlhf.errors import first_line
from ray_rlhf.models.attention.registry import Layer

MOST_SEQUENCES = 2**16 - 1  # CUDA's limit on that axis of a kernel's grid
_TOLERANCE = 0.05


class Sequences(NamedTuple):
    """Runs of queries, each with the keys that it sees. Its own are the last of them."""

    keys: Tensor  # every run's indices among the keys, end to end
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: list[int], keys: Sequence[np.ndarray], device: torch.device) -> Self:
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (queries, map(len, keys))
        )
        indices = torch.from_numpy(np.concatenate(keys)).to(device)
        return cls(indices, query_starts, key_starts, max(queries), max(map(len, keys)))


def packed(
    query: Tensor, key: Tensor, value: Tensor, runs: Sequences, window: int | None, scale: float
) -> Tensor:
    """Each [heads, tokens, width] -> [tokens, heads, width]. It is differentiable."""
    key, value = (one.transpose(0, 1).index_select(0, runs.keys) for one in (key, value))
    options: dict[str, Any] = {"window_size": ((window or 0) - 1, 0), "scale": scale}
    if torch.__version__ >= "2.12":
        options["enable_gqa"] = True
    else:
        key, value = (one.repeat_interleave(len(query) // one.shape[1], 1) for one in (key, value))
    found: Any = varlen.varlen_attn(query.transpose(0, 1), key, value, *runs[1:], **options)
    return found


def paged(
    query: Tensor, key: Tensor, value: Tensor, used: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Each page's queries over its first `used` keys; an unused page costs next to nothing.

    All but `used` are [pages, positions, width]. Returns the output, and the scores' log-sum-exp.
    """
    pages, queries, keys = len(query), query.shape[1], key.shape[1]
    numbers = torch.arange(pages + 1, dtype=torch.int32, device=query.device)
    output, lse = varlen.varlen_attn(
        query.flatten(0, 1)[:, None],
        key.flatten(0, 1)[:, None],
        value.flatten(0, 1)[:, None],
        numbers * queries,
        numbers * keys,
        queries,
        keys,
        return_aux=varlen.AuxRequest(lse=True),
        scale=scale,
        seqused_k=used.int(),
    )
    return output.view(pages, queries, -1), lse.view(pages, queries, 1)


def serves(kernel: Callable[..., Any], layer: Layer, like: Tensor) -> bool:
    """Whether `packed` or `paged` can take this layer, in the dtype and on the device of `like`."""
    if not like.is_cuda or like.dtype == torch.float32 or layer.key_width != layer.value_width:
        return False
    return _passes(kernel, layer.key_width, like.dtype, like.device)


@cache
def _passes(
    kernel: Callable[..., Any], width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(heads, 24, width, generator=generator) for heads in (4, 2, 2)]
    compare = _compare_packed if kernel is packed else _compare_paged
    try:
        # The caller may be in a pass that saves its activations in some other way, or not at all.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            pairs = compare(*(one.to(device, dtype).requires_grad_() for one in tensors))
        if all((own - plain).norm() <= _TOLERANCE * plain.norm() for own, plain in pairs):
            return True
        cause = "its result differs from plain attention's"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        cause = first_line(error)
    notices.post(f"FlashAttention is not used for {kernel.__name__} attention, as {cause}")
    return False


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _compare_packed(*tensors: Tensor) -> list[tuple[Tensor, Tensor]]:
    """One sequence in two runs, so that the second has more keys than queries."""
    query, key, value = tensors
    runs = Sequences.of([7, 17], [np.arange(7), np.arange(24)], query.device)
    key_heads, value_heads = (one.float().repeat_interleave(2, 0) for one in (key, value))
    scores, pairs = 0.2 * query.float() @ key_heads.mT, []
    for window in None, 5:
        visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (window or 24))
        plain = (scores.where(visible, -torch.inf).softmax(2) @ value_heads).transpose(0, 1)
        both = packed(query, key, value, runs, window, 0.2), plain
        own_grads, plain_grads = (
            torch.autograd.grad(one.square().sum(), tensors, retain_graph=True) for one in both
        )
        pairs += [both, *zip(own_grads, plain_grads, strict=True)]
    return pairs


@torch.no_grad()
def _compare_paged(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor]]:
    """One page is partly used, and the other not at all."""
    query = query[:2, :3].contiguous()
    output, lse = paged(query, key, value, torch.tensor([9, 0], device=key.device), 0.2)
    scores = 0.2 * query[0].float() @ key[0, :9].float().T
    plain = torch.stack([scores.softmax(1) @ value[0, :9].float(), torch.zeros_like(query[1])])
    return [(output, plain), (lse[0, :, 0], scores.logsumexp(1))]
