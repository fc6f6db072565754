"""Gated DeltaNet and a causal convolution's step, with fewer passes over memory.

They take the arguments of transformers' PyTorch functions, and are faster than those on a CPU.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

_CHUNK = 64
_EPSILON = 1e-6  # of the L2 norms, as in flash-linear-attention


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """[rows, tokens, heads, width], and the last state (Yang et al. 2024).

    Each token multiplies the state by `exp(g)`. It then moves what its key reads from the state
    towards its value, by the share `beta`.
    """
    rows, tokens, heads, width = value.shape

    def by_head(tensor: Tensor) -> Tensor:
        """[rows * heads, tokens, width]. Several heads may share a query and a key."""
        own = tensor.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return own[:, :, None].expand(-1, -1, heads // own.shape[1], -1, -1).flatten(0, 2)

    q, k, v, g, beta = map(by_head, (query, key, value, g[..., None], beta[..., None]))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + _EPSILON).rsqrt() for x in (q, k))
    if initial_state is None:
        initial_state = k.new_zeros(rows, heads, k.shape[-1], width)
    state, outputs = initial_state.flatten(0, 1).float(), []
    advance = _one_token if tokens == 1 and not torch.is_grad_enabled() else _chunk
    with torch.autocast("cpu", enabled=False):  # the state stays in float32
        for chunk in zip(*(x.split(_CHUNK, 1) for x in (q, k, v, g, beta)), strict=True):
            output, state = advance(state, *chunk)
            outputs.append(output.unflatten(0, (rows, heads)).transpose(1, 2))
    scaled = torch.cat(outputs, 1) * k.shape[-1] ** -0.5
    return scaled.to(query.dtype), state.unflatten(0, (rows, heads))


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * g.exp()
    by_key, by_query = (torch.cat([k, q], 1) @ state).split(1, 1)
    written = beta * (v - by_key)
    return by_query + (q * k).sum(-1, keepdim=True) * written, state.addcmul_(k.mT, written)


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what the earlier ones wrote, which is a triangular system."""
    decay, readers = g.cumsum(1), torch.cat([k, q], 1)
    between = (decay - decay.mT).tril().exp().tril()  # above the diagonal it would overflow
    key_key, query_key = ((readers @ k.mT).unflatten(1, (2, -1)) * between[:, None]).unbind(1)
    by_key, by_query = ((readers @ state).unflatten(1, (2, -1)) * decay.exp()[:, None]).unbind(1)
    identity = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)
    solved = torch.linalg.solve_triangular(
        beta * key_key, identity, upper=False, unitriangular=True
    )
    written, last = (solved * beta.mT) @ (v - by_key), decay[:, -1:]
    state = (state * last.exp()).baddbmm_((k * (last - decay).exp()).mT, written)
    return by_query.baddbmm(query_key, written), state


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """[rows, channels, tokens] go on from the last inputs, in `conv_state`, and replace them."""
    width, tokens = weight.shape[-1], hidden_states.shape[-1]
    if tokens == 1 and conv_state.shape[-1] == width:
        # Shifting the whole state at once is much faster than shifting each channel's few values.
        conv_state.copy_(conv_state.roll(-1))
        conv_state[..., -1:] = hidden_states
        windows = conv_state[:, :, None]
    else:
        seen = torch.cat([conv_state, hidden_states], -1)
        conv_state.copy_(seen[..., -conv_state.shape[-1] :])
        windows = seen.unfold(-1, width, 1)[:, :, -tokens:]
    summed = reduce(torch.add, (windows.float() * weight[:, None]).unbind(-1))
    output = (summed if bias is None else summed + bias[:, None]).to(weight.dtype)
    return (ACT2FN[activation](output) if activation else output).to(hidden_states.dtype)
