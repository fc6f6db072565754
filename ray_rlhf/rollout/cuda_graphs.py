"""The decode step in CUDA graphs: one for each of a few numbers of rows, all captured at the start.

Each graph is compared with the step itself on its first tokens. If one fails or differs, the user
is told, and decoding goes on without them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ray_rlhf.core import notices
from ray_rlhf.core.errors import first_line
from ray_rlhf.rollout.states import StateCache

_CHECKED_TOKENS = 3
_FEWEST_ROWS = 8


class StepInputs(NamedTuple):
    """Each has an entry for each token of a pass."""

    tokens: Tensor
    positions: Tensor
    adapters: Tensor  # slots
    lengths: Tensor  # that each token's sequence may reach, for longrope
    states: Tensor  # the slots of a hybrid's recurrent states
    shifts: Tensor  # what a prompt's images add to the positions that the model is given


class StepOutputs(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    trunk: Tensor  # [rows, width]


Step = Callable[[StepInputs, Tensor], StepOutputs]  # it also takes the block table


class DecodeGraphs:
    """Called like the `step` that it records. Pad the rows to `size_for` first."""

    def __init__(self, step: Step, rows: int, pages: int, states: StateCache) -> None:
        self.step, self.states, device = step, states, states.device
        self.graphs = dict[int, _Graph]()
        # A padding row is all zeros, and so writes to page 0 and to slot 0.
        zeros = (torch.zeros(rows, dtype=torch.long, device=device) for _ in StepInputs._fields)
        self.inputs = StepInputs(*zeros)
        self.table = torch.zeros(rows, pages, dtype=torch.int32, device=device)

    def capture(self, watch_syncs: bool) -> None:
        """With `watch_syncs`, no other thread may use the GPU: torch's watch is for a process."""
        rows, pool = len(self.table), torch.cuda.graph_pool_handle()
        powers = (2**power for power in reversed(range((rows - 1).bit_length())))
        try:
            # The largest goes first, so that the others fit in its memory.
            for size in rows, *(size for size in powers if size >= _FEWEST_ROWS):
                inputs = StepInputs(*(tensor[:size] for tensor in self.inputs))
                self.graphs[size] = _Graph(self.step, inputs, self.table[:size], pool, watch_syncs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # drivers fail in many ways
            self._give_up(first_line(error))

    def size_for(self, rows: int) -> int:
        return min((size for size in self.graphs if size >= rows), default=rows)

    def __call__(self, inputs: StepInputs, table: Tensor) -> StepOutputs:
        """The outputs are valid until the next call."""
        if not (graph := self.graphs.get(len(table))):
            return self.step(inputs, table)
        if graph.replays >= _CHECKED_TOKENS:
            return graph.replay(inputs, table)
        # A repeated step writes the same keys and values again, but would advance a state twice.
        restore = self.states.snapshot(inputs.states)
        outputs = graph.replay(inputs, table)
        restore(None)
        plain = self.step(inputs, table)
        if not _agree(outputs, plain):
            self._give_up("a graph's result differs from the eager step's")
        return plain

    def _give_up(self, cause: str) -> None:
        self.graphs = {}
        notices.post(f"Decoding goes on without CUDA graphs, which costs only speed: {cause}")


class _Graph:
    def __init__(
        self, step: Step, inputs: StepInputs, table: Tensor, pool: Any, watch_syncs: bool
    ) -> None:
        self.inputs, self.table, self.replays = inputs, table, 0
        step(inputs, table)  # a warm-up, which compiles and allocates workspaces
        if watch_syncs:
            # A model that reads from the device would fail half-way through the capture, and could
            # leave CUDA unusable. This finds it out safely.
            torch.cuda.set_sync_debug_mode("error")
            try:
                step(inputs, table)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA too, where the learner's ranks sample.
        with torch.cuda.graph(self.graph, pool=pool, capture_error_mode="thread_local"):
            self.outputs = step(inputs, table)

    def replay(self, inputs: StepInputs, table: Tensor) -> StepOutputs:
        for fixed, new in zip(self.inputs, inputs, strict=True):
            fixed.copy_(new)
        self.table[:, : table.shape[1]].copy_(table)
        self.graph.replay()
        self.replays += 1
        return self.outputs


def _agree(found: StepOutputs, right: StepOutputs) -> bool:
    """Both ran the same kernels, so at most the order of some sums differs."""
    own, plain = (outputs.logits.float().log_softmax(1) for outputs in (found, right))
    gaps = [
        ((own - plain).nan_to_num(torch.nan).abs() * plain.exp()).sum(1).mean(),
        (found.trunk - right.trunk).float().norm() / right.trunk.float().norm(),
    ]
    rounding = 1e-3 if right.trunk.dtype == torch.float32 else 0.15
    broken = plain.isnan().any()  # the engine reports that of a policy
    return bool((torch.stack(gaps) <= rounding).all() | broken)
