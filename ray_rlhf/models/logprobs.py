"""Log-probabilities of chosen tokens from hidden states, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]  # [n, width] -> logits [n, vocabulary]

CHUNK_ROWS = {"cpu": 128, "cuda": 1024}
_ROWS_A_THREAD = 4


def in_slices(logits: Tensor, *beside: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """On a CPU, split the rows into slices that fit in its cache. On a GPU, do not split."""
    if not logits.is_cpu or torch.compiler.is_compiling():
        return iter([(logits, *beside)])
    rows = _ROWS_A_THREAD * torch.get_num_threads()
    return zip(*(tensor.split(rows) for tensor in (logits, *beside)), strict=True)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Log-probs in float32. Sampler, policy and reference all use this, so that they agree."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def token_logprobs(head: Head, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """hidden [n, width], tokens [n] -> [n]. Differentiable in `hidden`; the head is frozen."""
    return _ChunkedLogprobs.apply(hidden, tokens, head, temperature)


def token_logprobs_of_trained_head(head: Head, hidden: Tensor, tokens: Tensor) -> Tensor:
    """The same, with a gradient for the head too. Each chunk's logits are computed twice."""

    def pick(chunk: Tensor, chosen: Tensor) -> Tensor:
        return log_softmax(head(chunk), 1.0).gather(1, chosen)[:, 0]

    rows = CHUNK_ROWS[hidden.device.type]
    chunks = zip(hidden.split(rows), tokens[:, None].split(rows), strict=True)
    return torch.cat([checkpoint(pick, *chunk, use_reentrant=False) for chunk in chunks])


class _ChunkedLogprobs(torch.autograd.Function):
    """Computes each chunk's gradient in the forward pass, so its logits need not be saved."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, head: Head, temperature: float) -> Tensor:
        with_gradient = ctx.needs_input_grad[0]
        rows = CHUNK_ROWS[hidden.device.type]
        picked, gradients = [], []
        for chunk, chosen in zip(hidden.split(rows), tokens[:, None].split(rows), strict=True):
            chunk = chunk.detach().requires_grad_(with_gradient)
            with torch.set_grad_enabled(with_gradient):
                logits = head(chunk)
            errors = torch.empty_like(logits) if with_gradient else logits
            for some, own, error in in_slices(logits.detach(), chosen, errors):
                logprobs = log_softmax(some, temperature)
                picked.append(logprobs.gather(1, own))
                if with_gradient:
                    # d(-log p[token]) / d(logits) = (p - one_hot(token)) / temperature
                    error.copy_(logprobs.exp_().scatter_(1, own, picked[-1].expm1()))
            if with_gradient:
                gradients += torch.autograd.grad(logits, chunk, errors)
        if with_gradient:
            ctx.save_for_backward(torch.cat(gradients))
            ctx.factor = -1 / temperature
        return torch.cat(picked)[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (gradients,) = ctx.saved_tensors
        return (gradients * (ctx.factor * upstream[:, None])).to(gradients.dtype), None, None, None
