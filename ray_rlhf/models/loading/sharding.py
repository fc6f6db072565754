"""The frozen base under ZeRO-3: each of the blocks' matrices is read and held by one rank.

Just before a block runs, forwards or backwards, its matrices are broadcast to the other ranks, and
those of the next block start on their way. In between, a rank has their shapes but no memory behind
them. So whatever autograd saved of them is valid again once they return.

DeepSpeed shards the trained tensors. It cannot shard 4-bit codes, or prefetch when passes differ.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_rlhf.core import hardware
from ray_rlhf.core.internals.torch import tree_leaves
from ray_rlhf.models.quantization.weights import QuantizedWeight

Weight = TypeVar("Weight", Tensor, QuantizedWeight)
_ALIGNMENT = 256  # bytes


class _Matrix:
    """One matrix, or its codes and scales, in one buffer that can be emptied and filled again."""

    def __init__(self, buffer: Tensor, owner: int, mine: bool, offload: bool) -> None:
        self.buffer, self.owner, self.resident = buffer, owner, mine and not offload
        self.on_host = buffer.to("cpu", copy=True) if mine and offload else None
        if self.on_host is not None and torch.cuda.is_available():
            self.on_host = self.on_host.pin_memory()
        self.transfer: Any = None
        self.free()

    def fetch(self, broadcast: bool) -> None:
        if not self.resident:
            self.buffer.untyped_storage().resize_(len(self.buffer))
        target = self.buffer.data  # or autograd would take this for a change of the weights
        if self.on_host is not None:
            target.copy_(self.on_host, non_blocking=True)
        if broadcast:
            self.transfer = dist.broadcast(target, self.owner, async_op=True)

    def wait(self) -> None:
        if self.transfer:
            self.transfer.wait()
        self.transfer = None

    def free(self) -> None:
        self.wait()
        if not self.resident:
            self.buffer.untyped_storage().resize_(0)


class BlockShards:
    """Every rank must add the same matrices, and run the same passes.

    With `offload`, a rank keeps its own matrices in the host's memory.
    """

    def __init__(self, blocks: Iterable[nn.Module], offload: bool) -> None:
        joined = dist.is_initialized()
        self.rank, ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.blocks, self.offload = list(blocks), offload
        self.matrices: list[list[_Matrix]] = [[] for _ in self.blocks]
        self.held_bytes = [0] * ranks
        self.fetched: set[int] = set()
        self.running: list[int] = []  # the blocks that some rank runs in this forward pass
        for number, block in enumerate(self.blocks):
            block.register_forward_pre_hook(partial(self._before_forward, number))
            block.register_forward_hook(partial(self._after_forward, number))

    @property
    def next_owner(self) -> int:
        return self.held_bytes.index(min(self.held_bytes))

    def add(self, block: int, weight: Weight) -> Weight:
        """The weight to compute with. Unless this rank is the `next_owner`, give only its shape."""
        owner, parts = self.next_owner, list[Tensor]()
        _map(weight, parts.append)
        sizes = [part.nbytes + -part.nbytes % _ALIGNMENT for part in parts]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=hardware.device())
        rooms = iter(buffer.split(sizes))

        def moved(part: Tensor) -> Tensor:
            room = next(rooms).view(part.dtype).as_strided(part.shape, part.stride())
            return room.copy_(part) if owner == self.rank else room

        weight = _map(weight, moved)
        self.matrices[block].append(_Matrix(buffer, owner, owner == self.rank, self.offload))
        self.held_bytes[owner] += len(buffer)
        return weight

    def free(self) -> None:
        """Call after a backward pass, or two blocks stay until the next pass."""
        self._keep(())

    def _before_forward(self, number: int, *_: Any) -> None:
        if number == 0:  # a rank that has the trunk's output skips it, but another may not
            runs = [not getattr(block, "skipped", False) for block in self.blocks]
            self.running = [n for n, some in enumerate(self.on_any_rank(runs)) if some]
        if number in self.running:
            self._gather(number, *[later for later in self.running if later > number][:1])

    def _after_forward(self, number: int, block: nn.Module, args: Any, output: Any) -> None:
        hidden = tree_leaves(output)[0]
        if hidden.requires_grad:
            goes_on = number and any(
                argument.requires_grad for argument in args if isinstance(argument, Tensor)
            )
            upcoming = [number - 1] if goes_on else []
            hidden.register_hook(lambda _: self._gather(number, *upcoming))

    def _gather(self, number: int, *upcoming: int) -> None:
        self._keep((number, *upcoming))
        for block in (number, *upcoming):
            for matrix in self.matrices[block] if block not in self.fetched else ():
                matrix.fetch(broadcast=len(self.held_bytes) > 1)
            self.fetched.add(block)
        for matrix in self.matrices[number]:
            matrix.wait()

    def _keep(self, numbers: tuple[int, ...]) -> None:
        for block in self.fetched.difference(numbers):
            for matrix in self.matrices[block]:
                matrix.free()
        self.fetched.intersection_update(numbers)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        if len(self.held_bytes) == 1:
            return flags
        counts = torch.tensor(flags, dtype=torch.int32, device=hardware.device())
        dist.all_reduce(counts)
        return counts.bool().tolist()


def _map(weight: Weight, change: Any) -> Weight:
    return change(weight) if isinstance(weight, Tensor) else weight.map(change)
