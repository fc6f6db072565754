"""The learner's ranks: dividing work among them, and joining what they find."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from ray_rlhf import hardware
from ray_rlhf.models.batching import by_prompt, pack, pack_shared
from ray_rlhf.models.prefixes import Ids

T = TypeVar("T")

LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"
_PATIENCE = timedelta(days=7)  # the others wait while the first waits for samples, however long


class MicroBatch(NamedTuple):
    rows: list[int]
    counts: bool  # false for one that only keeps its rank in step with the others


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, in the same order."""

    index: int = 0
    count: int = 1
    group: Any = None  # on the CPU, whatever the learner computes on

    @property
    def first(self) -> bool:
        return self.index == 0

    def deal(
        self, rows: Iterable[int], lengths: Sequence[int], budget: int, prompts: Sequence[Ids] = ()
    ) -> list[MicroBatch]:
        """This rank's micro-batches. All ranks get equally many, or ZeRO would hang.

        With `prompts` they are packed batches, and rows that share a prefix stay together.
        """
        if prompts:
            ordered = by_prompt(rows, prompts)
            runs = self._runs(ordered, lengths)
            hands = [pack_shared(run, lengths, budget, prompts) for run in runs]
        else:
            ordered = sorted(rows, key=lambda row: -lengths[row])
            hands = [pack(ordered[at :: self.count], lengths, budget) for at in range(self.count)]
        own = [MicroBatch(part, True) for part in hands[self.index]]
        shortest = sorted(ordered, key=lengths.__getitem__)[:1]
        return own + [MicroBatch(shortest, False)] * (max(map(len, hands)) - len(own))

    def from_first(self, compute: Callable[[], T]) -> T:
        box: list[Any] = [compute() if self.first else None]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def from_all(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter(self, values: list[T] | None, source: int) -> T:
        """The rank `source` gives a value for each rank."""
        box: list[Any] = [None]
        dist.scatter_object_list(box, values, src=source, group=self.group)
        return box[0]

    def totals(self, sums: Mapping[str, float]) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for theirs in self.from_all(dict(sums)):
            for name, value in theirs.items():
                totals[name] += value
        return dict(totals)

    def fill_in(self, table: Tensor) -> None:
        """Each rank has written its own rows of a table of zeros."""
        if self.count > 1:
            dist.all_reduce(table, group=self.group)

    def _runs(self, rows: list[int], lengths: Sequence[int]) -> list[list[int]]:
        """The rows in their order, cut into a run of about equally many tokens for each rank."""
        runs: list[list[int]] = [[] for _ in range(self.count)]
        before, total = 0, sum(lengths[row] for row in rows)
        for row in rows:
            runs[(before + lengths[row] // 2) * self.count // total].append(row)
            before += lengths[row]
        return runs


ALONE = Ranks()


def form_group(store: dist.Store, index: int, count: int, interface: str) -> Ranks:
    """The caller brings the store, since torch's usual one listens on every interface."""
    device = hardware.device()
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=index, world_size=count)
    if count == 1:
        return ALONE
    return Ranks(index, count, dist.new_group(backend="gloo", timeout=_PATIENCE))
