"""Running the decode step: in a CUDA graph, compiled, both, or eagerly.

A fast path is compared with the eager step on its first tokens. If it fails or differs, the user is
told, and the next slower path takes over.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Literal

import torch

from ray_rlhf import notices
from ray_rlhf.errors import first_line
from ray_rlhf.internals.torch import mark_dynamic, tree_leaves, tree_map
from ray_rlhf.models.logprobs import log_softmax
from ray_rlhf.rollout.decode_step import DecodeStep, StepInputs, StepOutputs

Step = Callable[[StepInputs, float], StepOutputs]

_CHECKED_TOKENS = 3
_FEWEST_ROWS = 8  # in a CUDA graph
# Compiling takes a minute or two. Under `auto` it waits until decoding has taken about as long.
_STEPS_BEFORE_COMPILING = 20_000


class StepRunner:
    """Called like the `DecodeStep` that it wraps, and runs it by the fastest path that works."""

    def __init__(self, step: DecodeStep, setting: bool | Literal["auto"]) -> None:
        self.step, self.steps = step, 0
        cuda = step.cache.responses.like.is_cuda
        self.captures = cuda and setting is not False
        self.compile_at: int | None = 0 if setting is True else None
        if setting == "auto" and cuda:
            self.compile_at = _STEPS_BEFORE_COMPILING
        self.compiled: Step | None = None
        self.graphs: dict[Hashable, _Graph] = {}
        self.checked: Counter[Hashable] = Counter()
        self.pool: Any = None  # the memory pool that the graphs share

    def rows(self, active: int, most: int) -> int:
        """How many rows the step should have, with padding. Graphs come in powers of two."""
        if self.captures:
            return min(max(1 << (active - 1).bit_length(), _FEWEST_ROWS), max(most, 2))
        # Torch.compile specialises on a size of 1.
        return max(active, 2) if self.compiles else active

    def pages(self, used: int, capacity: int) -> int:
        """How many pages of a pool the step should look at."""
        if self.captures:
            return capacity
        return min(max(used, 2), capacity) if self.compiles else used

    @property
    def compiles(self) -> bool:
        return self.compile_at is not None and self.steps >= self.compile_at

    def forget_graphs(self) -> None:
        """Call when the KV cache has moved."""
        for key in self.graphs:
            del self.checked[key]
        self.graphs, self.pool = {}, None

    def __call__(self, inputs: StepInputs, temperature: float) -> StepOutputs:
        """The outputs are valid until the next call."""
        while self.captures or self.compiles:
            try:
                outputs = self._fast(inputs, temperature)
                break
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers fail in many ways
                self._fall_back(first_line(getattr(error, "inner_exception", error)))
        else:
            outputs = self.step(inputs, temperature)
        self.steps += 1
        return outputs

    def _fast(self, inputs: StepInputs, temperature: float) -> StepOutputs:
        if self.compiles and not self.compiled:
            self.forget_graphs()
            self.compiled = _compile(self.step)
        fast: Step = self.compiled or self.step
        key: Hashable = temperature, *inputs.tables
        if self.captures:
            key = key, len(inputs.tokens)
            if key not in self.graphs:
                self.pool = self.pool or torch.cuda.graph_pool_handle()
                self.graphs[key] = _Graph(fast, inputs, temperature, self.pool)
            fast = self.graphs[key]
        if self.checked[key] < _CHECKED_TOKENS:
            self.checked[key] += 1
            self._check(fast(inputs, temperature), inputs, temperature)
        return fast(inputs, temperature)

    def _check(self, found: StepOutputs, inputs: StepInputs, temperature: float) -> None:
        """A step may be repeated, since it writes the same slots of the cache again.

        Rounding may change which token is drawn, so the draw is checked on the fast logits.
        """
        eager = self.step(inputs, temperature)
        own, right = (log_softmax(one.logits, temperature or 1.0) for one in (found, eager))
        tokens, _ = self.step.token_sampler(found.logits, inputs.uniforms, temperature)
        rounding = 1e-3 if eager.trunk.dtype == torch.float32 else 0.15
        gaps = [
            ((own - right).nan_to_num(torch.nan).abs() * right.exp()).sum(1).mean(),
            (found.logprobs - own.gather(1, found.tokens[:, None])[:, 0]).abs().max(),
            (found.trunk - eager.trunk).float().norm() / eager.trunk.float().norm(),
        ]
        drawn_alike = (tokens != found.tokens).sum() <= max(len(tokens) // 4, 1)
        agrees = (torch.stack(gaps) <= rounding).all() & drawn_alike
        if not (agrees | eager.logprobs.isnan().any()):  # the sampler reports a broken policy
            raise RuntimeError("its result differs from the eager step's")

    def _fall_back(self, cause: str) -> None:
        self.forget_graphs()
        if self.compiles:
            self.compile_at, self.compiled, name = None, None, "torch.compile"
        else:
            self.captures, name = False, "CUDA graphs"
        notices.post(f"Decoding goes on without {name}, which costs only speed: {cause}")


def _compile(step: DecodeStep) -> Step:
    """One graph serves any number of rows and pages."""
    compiled = torch.compile(step.__call__, fullgraph=True)

    def run(inputs: StepInputs, temperature: float) -> StepOutputs:
        caches = [tensor for pool in step.cache for tensor in (*pool.keys, *pool.values)]
        for tensor in (*tree_leaves(inputs), *caches):
            mark_dynamic(tensor, int(tensor is inputs.slots))
        return compiled(inputs, temperature)

    return run


class _Graph:
    """A step with fixed shapes and temperature, recorded once and replayed in one launch."""

    def __init__(self, step: Step, inputs: StepInputs, temperature: float, pool: Any) -> None:
        self.inputs = tree_map(torch.clone, inputs)
        step(self.inputs, temperature)  # a warm-up, which compiles and allocates workspaces
        # A model that reads from the device would fail half-way through the capture, and could
        # leave CUDA unusable. This finds it out safely.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(self.inputs, temperature)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA too, where the learner's ranks sample.
        with torch.cuda.graph(self.graph, pool=pool, capture_error_mode="thread_local"):
            self.outputs = step(self.inputs, temperature)

    def __call__(self, inputs: StepInputs, _: float) -> StepOutputs:
        for fixed, new in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            fixed.copy_(new)
        self.graph.replay()
        return self.outputs
