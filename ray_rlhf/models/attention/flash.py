"""FlashAttention for packed rows on a GPU, through torch's `varlen_attn`.

The kernel is compared with plain attention before its first use. If it is missing, fails or
differs, the user is told, and attention goes by matrix products as it does on a CPU.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from ray_rlhf.core import notices
from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.torch import saving_plainly
from ray_rlhf.models.attention.registry import Layer, TokenRun

_TOLERANCE = 0.05
_GROUPS_HEADS = torch.__version__ >= "2.12"


class FlashKernel(NamedTuple):
    """A differentiable `Kernel` that torch.compile can trace."""

    keys: Tensor  # every run's indices among the keys, end to end
    query_starts: Tensor
    key_starts: Tensor
    # These two are empty. A length can vary in a compiled block, where a number would be constant.
    longest_queries: Tensor
    longest_keys: Tensor
    window: int | None

    @classmethod
    def of(cls, runs: Sequence[TokenRun], window: int | None, device: torch.device) -> Self:
        sizes = [run.queries for run in runs], [len(run.keys) for run in runs]
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(own)], dtype=torch.int32, device=device) for own in sizes
        )
        queries, keys = (torch.empty(max(2, *own), 0, device=device) for own in sizes)
        indices = torch.from_numpy(np.concatenate([run.keys for run in runs])).to(device)
        return cls(indices, query_starts, key_starts, queries, keys, window)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (
            part.squeeze(0).to(value.dtype).transpose(0, 1) for part in (query, key, value)
        )
        key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        options: dict[str, Any] = {"window_size": ((self.window or 0) - 1, 0), "scale": scale}
        if _GROUPS_HEADS:
            options["enable_gqa"] = True
        else:
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        starts = self.query_starts, self.key_starts
        longest = self.longest_queries.shape[0], self.longest_keys.shape[0]
        output: Any = varlen.varlen_attn(query, key, value, *starts, *longest, **options)
        return output[None]


def serves(layer: Layer, like: Tensor) -> bool:
    """Whether the kernel can take this layer, in the dtype and on the device of `like`."""
    if not like.is_cuda or like.dtype == torch.float32:
        return False
    return _passes(layer.key_width, layer.value_width, like.dtype, like.device)


@cache
def _passes(key_width: int, value_width: int, dtype: torch.dtype, device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 24, key_width), (2, 24, key_width), (2, 24, value_width)
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    try:
        with torch.enable_grad(), saving_plainly():
            pairs = _with_plain_results(*(tensor.requires_grad_() for tensor in tensors))
        if all((own - plain).norm() <= _TOLERANCE * plain.norm() for own, plain in pairs):
            return True
        cause = "its result differs from plain attention's"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        cause = first_line(error)
    notices.post(f"Packed rows go on without FlashAttention, which costs only speed: {cause}")
    return False


def _with_plain_results(*tensors: Tensor) -> list[tuple[Tensor, Tensor]]:
    """One sequence in two runs, so that the second has more keys than queries."""
    query, key, value = tensors
    runs = [TokenRun(7, np.arange(7)), TokenRun(17, np.arange(24))]
    key_heads, value_heads = (part.float().repeat_interleave(2, 0) for part in (key, value))
    scores, pairs = 0.2 * query.float() @ key_heads.mT, []
    for window in None, 5:
        visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (window or 24))
        plain = (scores.where(visible, -torch.inf).softmax(2) @ value_heads).transpose(0, 1)
        kernel = FlashKernel.of(runs, window, query.device)
        both = kernel(query[None], key[None], value[None], 0.2)[0], plain
        own_grads, plain_grads = (
            torch.autograd.grad(output.square().sum(), tensors, retain_graph=True)
            for output in both
        )
        pairs += [both, *zip(own_grads, plain_grads, strict=True)]
    return pairs
