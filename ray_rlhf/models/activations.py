"""What the trained blocks hold for the backward pass, if not everything: inputs, or a few bits."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from ray_rlhf.models.overlays import LoraLinear, Switch

Restore = Callable[[], Tensor]


@contextmanager
def recomputing(blocks: Iterable[nn.Module], switch: Switch) -> Iterator[None]:
    def rerunnable(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        as_it_was = switch.bookmark()

        def compute(*args: Any) -> Any:
            with as_it_was():
                return forward(*args, **kwargs)

        return checkpoint(compute, *args, use_reentrant=False, preserve_rng_state=False)

    with ExitStack() as undo:
        for block in blocks:
            block.forward = partial(rerunnable, block.forward)
            undo.callback(delattr, block, "forward")
        yield


class Site(NamedTuple):
    """Where a tensor is saved. It is the same in every block."""

    name: str
    kind: str  # adapter, attention, norm or other


@contextmanager
def storing(
    blocks: Iterable[nn.Module], store: Callable[[Tensor, Site], Restore]
) -> Iterator[None]:
    """Give `store` each activation that the blocks save, once and flat."""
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
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        laid_out, (name, kind, _) = tensor.detach().permute(order), inside[-1]
        layout = laid_out.numel() if laid_out.is_contiguous() else (tensor.shape, tensor.stride())
        key = (
            StorageWeakRef(tensor.untyped_storage()),
            tensor.storage_offset(),
            tensor._version,
            layout,
        )
        counts[name] += 1
        if key not in known:
            known[key] = store(laid_out.reshape(-1), Site(f"{name}:{counts[name]}", kind))
        restore, shape, back = known[key], laid_out.shape, [*map(order.index, range(len(order)))]
        return lambda: restore().view(shape).permute(back)

    with ExitStack() as hooks:
        for name, module in (named for block in blocks for named in block.named_modules()):
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()))
        yield
    known.clear()  # the graph holds `pack`, and would so hold every tensor until its end


def _kind(module: nn.Module) -> str | None:
    name = type(module).__name__.lower()
    kinds = (kind for kind in ("norm", "attention") if kind in name)
    return "adapter" if isinstance(module, LoraLinear) else next(kinds, None)


def _is_activation(tensor: Tensor, adapter_input: Tensor | None) -> bool:
    """As opposed to a weight, a mask, a rotary table, or a statistic of each token."""
    if not tensor.is_floating_point() or tensor.dim() < 2 or tensor.shape[-1] == 1:
        return False
    if not tensor.requires_grad:  # as the lowest adapter's input does not
        return adapter_input is not None and tensor.data_ptr() == adapter_input.data_ptr()
    node = tensor.grad_fn
    while node and node.name().startswith(("ToCopy", "TBackward", "Permute", "Transpose")):
        node = node.next_functions[0][0]
    return node is not None and not hasattr(node, "variable")
