"""Attention for packed rows without FlashAttention, over one tile of queries at a time.

The backward pass computes the probabilities again, so memory is linear in the tokens. It is made of
matrix products, which on a CPU in bfloat16 take at most half the time of torch's own kernel.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.core.internals.torch import content_of, handle, softmax_backward
from ray_rlhf.models.attention.masked import masked_attention
from ray_rlhf.models.attention.registry import Layer, TokenRun

# Queries in a tile: short runs are joined up to the first, and long ones cut at the second.
_JOINED, _LONGEST_TILE = 128, 256


class _Tile(NamedTuple):
    queries: slice
    keys: Tensor  # the indices of all that any of these queries sees
    bias: Tensor  # [queries for one KV head, keys]


class TiledKernel(NamedTuple):
    """A differentiable `Kernel` that torch.compile can trace."""

    tiles: Tensor  # a handle

    @classmethod
    def of(cls, runs: Sequence[TokenRun], layer: Layer, like: Tensor) -> Self:
        return cls(handle(list(_tiles(runs, layer, like))))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (part.squeeze(0).to(value.dtype) for part in (query, key, value))
        query = _by_kv_head(query, len(key))
        return _attend(query, key.contiguous(), value.contiguous(), self.tiles, scale)[0][None]


def _tiles(runs: Sequence[TokenRun], layer: Layer, like: Tensor) -> Iterator[_Tile]:
    """A long run's tiles are views of one mask and one list of keys, so they take no memory."""
    reach = layer.window or max(len(run.keys) for run in runs)

    def bias(visible: np.ndarray) -> Tensor:
        mask = torch.from_numpy(visible).to(like.device)
        return torch.where(mask, 0.0, -torch.inf).to(like.dtype).repeat_interleave(group, 0)

    def in_reach(queries: int, keys: int) -> int:
        return min(keys, queries + reach - 1)

    def is_alone(together: list[TokenRun]) -> bool:
        return len(together) == 1 and together[0].causal

    group, start = layer.heads // layer.kv_heads, 0
    joined = list(_joined(runs))
    if alone := [together[0] for together in joined if is_alone(together)]:
        most = min(max(run.queries for run in alone), _LONGEST_TILE)
        band = bias(_band(most, in_reach(most, max(len(run.keys) for run in alone)), reach))
    for together in joined:
        if is_alone(together):
            (run,) = together
            keys = torch.from_numpy(run.keys).to(like.device)
            for first in range(len(keys) - run.queries, len(keys), _LONGEST_TILE):
                size = min(_LONGEST_TILE, len(keys) - first)
                seen = keys[: first + size][-in_reach(size, first + size) :]
                yield _Tile(slice(start, start + size), seen, band[-size * group :, -len(seen) :])
                start += size
            continue
        parts = [
            run._replace(keys=run.keys[-in_reach(run.queries, len(run.keys)) :]) for run in together
        ]
        union = np.unique(np.concatenate([part.keys for part in parts]))
        rows = [np.zeros((part.queries, len(union)), dtype=bool) for part in parts]
        for own, part in zip(rows, parts, strict=True):
            own[:, np.searchsorted(union, part.keys)] = _band(
                part.queries, len(part.keys), reach, part.causal
            )
        visible, keys = np.concatenate(rows), torch.from_numpy(union).to(like.device)
        yield _Tile(slice(start, start + len(visible)), keys, bias(visible))
        start += len(visible)


def _joined(runs: Sequence[TokenRun]) -> Iterator[list[TokenRun]]:
    together: list[TokenRun] = []
    for run in runs:
        if together and run.queries + sum(own.queries for own in together) > _JOINED:
            yield together
            together = []
        together.append(run)
    yield together


def _band(queries: int, keys: int, reach: int, causal: bool = True) -> np.ndarray:
    """[queries, keys]: what the last tokens of a sequence see."""
    own, others = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    return ((others <= own) | (not causal)) & (others > own - reach)


@torch.library.custom_op("ray_rlhf::tiled_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, [tokens, heads, width], and the log-sum-exp of each query's scores."""
    output, totals = _empty_results(query, key, value)
    by_kv_head = output.unflatten(1, (len(key), -1)).transpose(0, 1)
    for queries, keys, bias in content_of(tiles):
        some = query[:, None, queries].flatten(2, 3)
        seen, values = (part.index_select(1, keys)[:, None] for part in (key, value))
        found = masked_attention(some, seen, values, bias[None, None], scale)
        for whole, own in zip((by_kv_head, totals), found, strict=True):
            whole[:, queries] = own[:, 0].reshape(whole[:, queries].shape)
    return output, totals


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    kv_heads, tokens, group, _width = query.shape
    output = query.new_empty(tokens, kv_heads * group, value.shape[2])
    return output, query.new_empty(kv_heads, tokens, group, 1, dtype=torch.float32)


_attend.register_fake(_empty_results)


@torch.library.custom_op("ray_rlhf::tiled_attention_backward", mutates_args=())
def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Tensor,
    totals: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Unscaled, in the layouts that are quickest to write. Keys' and values' are by token."""
    # A shared prefix adds up the gradients of many tiles, so the sums are float32.
    key_grad, value_grad = _by_token_zeros(key), _by_token_zeros(value)
    query_grads = []
    for queries, keys, bias in content_of(tiles):
        some, given, total = (part[:, queries].flatten(1, 2) for part in (query, upstream, totals))
        seen = key.index_select(1, keys)
        weights = _shifted_scores(some, seen, bias, scale, total).softmax(2)
        score_grad = softmax_backward(given @ value.index_select(1, keys).mT, weights)
        query_grads.append(score_grad @ seen)
        key_grad.index_add_(0, keys, (some.mT @ score_grad).permute(2, 0, 1).float())
        value_grad.index_add_(0, keys, (given.mT @ weights).permute(2, 0, 1).float())
    return torch.cat(query_grads, 1).view(query.shape), key_grad, value_grad


@_gradients.register_fake
def _(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), _by_token_zeros(key), _by_token_zeros(value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.scale = inputs[4]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, *rest = ctx.saved_tensors
    upstream = _by_kv_head(upstream.transpose(0, 1), len(query))
    query_grad, key_grad, value_grad = _gradients(upstream, query, *rest, ctx.scale)
    key_grad, value_grad = (
        grad.to(query.dtype).transpose(0, 1) for grad in (key_grad * ctx.scale, value_grad)
    )
    return query_grad * ctx.scale, key_grad, value_grad, None, None


_attend.register_autograd(_backward, setup_context=_save)


def _shifted_scores(
    query: Tensor, key: Tensor, bias: Tensor, scale: float, total: Tensor
) -> Tensor:
    """Scores [KV heads, queries, keys]. Their log-sum-exp is taken off before rounding."""
    if query.dtype == torch.float16:  # Pythia's scores overflow it
        return _shifted_scores(query.float(), key.float(), bias.float(), scale, total).half()
    return (bias - total.to(bias.dtype)).baddbmm_(query, key.mT, alpha=scale)


def _by_kv_head(query: Tensor, kv_heads: int) -> Tensor:
    """[heads, tokens, width] -> [KV heads, tokens, heads of each, width]."""
    return query.unflatten(0, (kv_heads, -1)).transpose(1, 2).contiguous()


def _by_token_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.transpose(0, 1).shape, dtype=torch.float32)
