"""Gradient checkpointing of the trained blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ray_rlhf.models.lora.layers import AdapterSwitch


@contextmanager
def recomputing(blocks: Iterable[nn.Module], switch: AdapterSwitch) -> Iterator[None]:
    """Each block runs again in the backward pass, with the same adapters and dropout masks."""

    def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        restored = switch.snapshot()

        def compute(*args: Any) -> Any:
            with restored():
                return forward(*args, **kwargs)

        return checkpoint(compute, *args, use_reentrant=False, preserve_rng_state=False)

    with ExitStack() as undo:
        for block in blocks:
            block.forward = partial(checkpointed, block.forward)
            undo.callback(delattr, block, "forward")
        yield
