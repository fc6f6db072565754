"""The learner's ranks: sharding rows among them, and the collectives that join their results."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import psutil
import torch.distributed as dist
from torch import Tensor

from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError
from ray_rlhf.models.batching import by_prompt, packed_micro_batches, padded_micro_batches
from ray_rlhf.text.prefixes import Ids

T = TypeVar("T")
LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"
_TIMEOUT = timedelta(days=7)  # the other ranks wait in a broadcast while rank 0 waits for samples


class MicroBatch(NamedTuple):
    rows: list[int]
    weight: int  # 1, or 0 for a filler that only gives every rank the same number of passes


@dataclass(frozen=True)
class Ranks:
    """This process's view of the learner's process group. All ranks must make the same calls."""

    rank: int = 0
    world_size: int = 1
    group: Any = None  # uses gloo on the CPU, even if the learner is on GPUs

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(
        self, rows: Iterable[int], lengths: Sequence[int], budget: int, prompts: Sequence[Ids] = ()
    ) -> list[MicroBatch]:
        """This rank's micro-batches. Every rank gets the same number, or ZeRO would hang.

        With `prompts` they are packed batches, and rows that share a prefix stay together.
        """
        world = self.world_size
        if prompts:
            rows = by_prompt(rows, prompts)
            shards = [
                packed_micro_batches(own, lengths, budget, prompts)
                for own in self._split_by_tokens(rows, lengths)
            ]
        else:
            rows = sorted(rows, key=lambda row: -lengths[row])
            shards = [padded_micro_batches(rows[n::world], lengths, budget) for n in range(world)]
        batches = [MicroBatch(batch, 1) for batch in shards[self.rank]]
        shortest = sorted(rows, key=lengths.__getitem__)[:1]
        return batches + [MicroBatch(shortest, 0)] * (max(map(len, shards)) - len(batches))

    def broadcast(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only, and return its result on every rank."""
        box: list[Any] = [compute() if self.is_main else None]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter(self, values: list[T] | None, source: int) -> T:
        """The rank `source` gives a value for each rank."""
        box: list[Any] = [None]
        dist.scatter_object_list(box, values, src=source, group=self.group)
        return box[0]

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor's contents with its sum over the ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)

    def sum_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for theirs in self.all_gather(dict(metrics)):
            for name, value in theirs.items():
                totals[name] += value
        return dict(totals)

    def _split_by_tokens(self, rows: list[int], lengths: Sequence[int]) -> list[list[int]]:
        """Consecutive rows for each rank, with about the same number of tokens."""
        parts: list[list[int]] = [[] for _ in range(self.world_size)]
        before, total = 0, sum(lengths[row] for row in rows)
        for row in rows:
            parts[(before + lengths[row] // 2) * self.world_size // total].append(row)
            before += lengths[row]
        return parts


SINGLE_RANK = Ranks()


def interface_of(address: str) -> str:
    """The network interface that has this node's address, which may be a host name."""
    with suppress(OSError):
        own = {found[4][0] for found in socket.getaddrinfo(address, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if own & {entry.address for entry in addresses}:
                return name
        if any(str(one).startswith("127.") for one in own):
            return LOOPBACK
    raise InputError(
        f"Ray knows a node as {address}, which is on none of its network interfaces, so the ranks "
        "cannot tell which to use. Start Ray there with another --node-ip-address, or with "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME set"
    )


def init_process_group(store: dist.Store, rank: int, world_size: int, interface: str) -> Ranks:
    """The caller supplies the store, because torch's default one listens on every interface."""
    device = hardware.device()
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # Without `device_id` NCCL guesses a rank's GPU from its number, wrongly if nodes differ.
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu)
    if world_size == 1:
        return SINGLE_RANK
    return Ranks(rank, world_size, dist.new_group(backend="gloo", timeout=_TIMEOUT))
