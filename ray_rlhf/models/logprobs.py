"""Log-probabilities of chosen tokens from hidden states, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ray_rlhf.models.top_tokens import TopTokens

Head = Callable[[Tensor], Tensor]  # [n, width] -> logits [n, vocabulary]

CHUNK_ROWS = {"cpu": 128, "cuda": 1024}
_ROWS_A_THREAD = 4


def in_slices(logits: Tensor, *beside: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """On a CPU, split the rows into slices that fit in its cache. On a GPU, do not split."""
    if not logits.is_cpu:
        return iter([(logits, *beside)])
    rows = _ROWS_A_THREAD * torch.get_num_threads()
    return zip(*(tensor.split(rows) for tensor in (logits, *beside)), strict=True)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Log-probs in float32. Sampler, policy and reference all use this, so that they agree."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


class TokenStatistics(NamedTuple):
    """Each is [n]."""

    logprobs: Tensor
    entropy: Tensor | None  # of the whole distribution
    log_mass: Tensor | None  # of the tokens that `logprobs` are renormalised over; no gradient


def token_logprobs(head: Head, hidden: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """hidden [n, width], tokens [n] -> [n]. Differentiable in `hidden`; the head is frozen."""
    return token_statistics(head, hidden, tokens, temperature).logprobs


def token_statistics(
    head: Head,
    hidden: Tensor,
    tokens: Tensor,
    temperature: float,
    entropy: bool = False,
    top: TopTokens | None = None,
    kept: Tensor | None = None,
) -> TokenStatistics:
    """The same, with the entropy if asked. With `top`, renormalised over the `kept` [n] tokens."""
    kept = torch.zeros_like(tokens) if kept is None else kept
    log_mass, *found = _ChunkedLogprobs.apply(hidden, tokens, kept, head, temperature, entropy, top)
    return TokenStatistics(found[0], found[1] if entropy else None, log_mass if top else None)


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
    def forward(
        ctx: Any,
        hidden: Tensor,
        tokens: Tensor,
        kept: Tensor,
        head: Head,
        temperature: float,
        entropy: bool,
        top: TopTokens | None,
    ) -> tuple[Tensor, ...]:
        with_gradient, rows = ctx.needs_input_grad[0], CHUNK_ROWS[hidden.device.type]
        outputs: list[list[Tensor]] = [[] for _ in range(1 + entropy)]  # log-probs, and entropy
        gradients: list[list[Tensor]] = [[] for _ in outputs]
        masses = []
        chunks = (whole.split(rows) for whole in (hidden, tokens[:, None], kept[:, None]))
        for chunk, chosen, counts in zip(*chunks, strict=True):
            chunk = chunk.detach().requires_grad_(with_gradient)
            with torch.set_grad_enabled(with_gradient):
                logits = head(chunk)
            # For each output, -temperature times its gradient in the logits.
            errors = [torch.empty_like(logits) for _ in outputs] if with_gradient else []
            for some, own, count, *error in in_slices(logits.detach(), chosen, counts, *errors):
                logprobs = log_softmax(some, temperature)
                if entropy:
                    terms = torch.special.entr(probs := logprobs.exp())  # -p log p
                    outputs[1].append(total := terms.sum(1, keepdim=True))
                    if with_gradient:
                        error[1].copy_(probs.mul_(total).sub_(terms))
                if top:
                    logprobs.masked_fill_(~top.mask(logprobs.exp(), own, count), -torch.inf)
                    masses.append(logprobs.logsumexp(1, keepdim=True))
                    logprobs -= masses[-1]
                outputs[0].append(logprobs.gather(1, own))
                if with_gradient:  # p - one_hot(token), in a form that sums to 0 despite rounding
                    others = logprobs.exp_().scatter_(1, own, 0.0)
                    error[0].copy_(others.scatter_(1, own, -others.sum(1, keepdim=True)))
            for found, one in zip(gradients, errors, strict=False):
                found += torch.autograd.grad(logits, chunk, one, retain_graph=one is not errors[-1])
        if with_gradient:
            ctx.save_for_backward(*map(torch.cat, gradients))
            ctx.factor = -1 / temperature
        log_mass = torch.cat(masses)[:, 0] if top else hidden.new_empty(0)
        ctx.mark_non_differentiable(log_mass)
        return log_mass, *(torch.cat(output)[:, 0] for output in outputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, upstream, strict=True)
        total = reduce(torch.add, (saved * (ctx.factor * one[:, None]) for saved, one in pairs))
        return total.to(ctx.saved_tensors[0].dtype), *[None] * 6
