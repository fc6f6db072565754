"""Intercepting the activations that the trained blocks save for the backward pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_rlhf.core.internals.torch import data_key
from ray_rlhf.models.lora.layers import LoraLinear

Restore = Callable[[], Tensor]
# What happens to a trained weight on its way into a matmul.
_REARRANGING = "ToCopy", "TBackward", "Permute", "Transpose", "ConstantPad"


class Site(NamedTuple):
    """The point in a block at which a tensor is saved. All blocks have the same sites."""

    name: str
    kind: str  # adapter, attention, norm or other


@contextmanager
def intercepting(
    blocks: Iterable[nn.Module], store: Callable[[Tensor, Site], Restore]
) -> Iterator[None]:
    """Give `store` each activation that the blocks save, once, as a vector."""
    inside: list[tuple[str, str, Tensor | None]] = []  # each open module's name, kind and input
    counts: Counter[str] = Counter()
    known: dict[Any, Restore] = {}

    def enter(name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not inside:
            counts.clear()
        kind = _kind(module) or (inside[-1][1] if inside else "other")
        inside.append((name, kind, args[0] if isinstance(module, LoraLinear) else None))

    def leave(*_: Any) -> None:
        inside.pop()

    def pack(tensor: Tensor) -> Restore:
        if not inside or not _is_activation(tensor, inside[-1][2]):
            return tensor.detach().detach
        axes = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        permuted, (name, kind, _) = tensor.detach().permute(axes), inside[-1]
        extent = permuted.numel() if permuted.is_contiguous() else (tensor.shape, tensor.stride())
        key = data_key(tensor), extent
        counts[name] += 1
        if key not in known:
            known[key] = store(permuted.reshape(-1), Site(f"{name}:{counts[name]}", kind))
        restore, shape, back = known[key], permuted.shape, [*map(axes.index, range(len(axes)))]
        return lambda: restore().view(shape).permute(back)

    with ExitStack() as hooks:
        for name, module in (named for block in blocks for named in block.named_modules()):
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()))
        yield
    known.clear()  # the graph holds `pack`, which would otherwise keep every tensor alive


def _kind(module: nn.Module) -> str | None:
    name = type(module).__name__.lower()
    if any(isinstance(child, nn.Conv1d) for child in module.children()):  # a recurrent layer
        name = "attention"
    kinds = (kind for kind in ("norm", "attention") if kind in name)
    return "adapter" if isinstance(module, LoraLinear) else next(kinds, None)


def _is_activation(tensor: Tensor, adapter_input: Tensor | None) -> bool:
    """False for a weight, a mask, a rotary table, or a per-token statistic."""
    if not tensor.is_floating_point() or tensor.dim() < 2 or tensor.shape[-1] == 1:
        return False
    if not tensor.requires_grad:  # the lowest adapter's input needs no gradient
        return adapter_input is not None and tensor.data_ptr() == adapter_input.data_ptr()
    node = tensor.grad_fn
    while node and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    return node is not None and not hasattr(node, "variable")
