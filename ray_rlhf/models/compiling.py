"""Fusion by torch.compile: one block is compiled, and serves every block like it.

Attention stays outside, so one compilation fits any number of tokens, a prefill and a decode step.
A compiled block is compared with the eager one on the run's own tokens, at first and then ever more
rarely. If it fails or differs, the user is told, and the blocks run eagerly.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_rlhf.config.specs import ModelSpec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.torch import (
    allowing_compilations,
    content_of,
    handle,
    mark_dynamic,
    saving_plainly,
    tree_leaves,
)
from ray_rlhf.models.attention.flash import FlashKernel
from ray_rlhf.models.attention.registry import Kernel, Layer
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.lora.layers import AdapterSwitch
from ray_rlhf.models.matmul import FEW_ROWS
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.recurrent.mixers import mixing_within
from ray_rlhf.models.recurrent.step import StepRecurrence, steps_as_a_whole

logger = logging.getLogger(__name__)

Forward = Callable[[Tensor], Any]  # a block with all its arguments but the hidden states

# The compiler plans for this size whatever it meets first, so a resumed run rounds as before.
_USUAL_TOKENS, _USUAL_ROWS = 1000, 30
_CONVOLUTION_ROWS = 16  # in float32, torch compiles a convolution anew on each side of this
_MOST_VARIANTS = 256  # in a process; each trial of a sweep may add a few
_CHECKED_CALLS = frozenset(8**power for power in range(12))
# With more threads, Inductor would start a pool of processes in every worker.
_OPTIONS: dict[str, Any] = {"compile_threads": 1, "size_asserts": False}
_lock = threading.RLock()  # tracing changes state that all threads see


def why_not_compiled(spec: ModelSpec, role: str) -> str | None:
    """The setting that rules out compiling for the "sampler" or the "learner", if there is one."""
    if not spec.lora:
        return "lora: null makes every block a class of its own"
    if role == "learner" and spec.parts.score_head:
        return "a reward model's rows are not packed"
    if role == "learner" and spec.lora.dropout:
        return "lora.dropout needs padded rows"
    if role == "learner" and spec.activations == "compress":
        return "learner.activations: compress has to see each operation"
    return None


def compilable_blocks(backbone: Backbone) -> dict[nn.Module, Layer]:
    """The blocks in which only attention mixes tokens, each with its attention layer."""
    recurrent = {mixer.block for mixer in backbone.mixers}
    return {
        block: layer
        for block in decoder_blocks(backbone.model)
        for module in block.modules()
        if block not in recurrent and (layer := vars(module).get("probed_layer"))
    }


class BlockCompiler:
    """Within `compiled`, a pass over a packed row runs compiled blocks. `role` is for messages."""

    def __init__(self, backbone: Backbone, switch: AdapterSwitch, role: str) -> None:
        self.switch, self.role, self.failed = switch, role, False
        self.like = backbone.model.get_input_embeddings().weight.new_empty(0)
        self.layers = compilable_blocks(backbone)
        blocks = decoder_blocks(backbone.model)
        mixers = (steps_as_a_whole(block, backbone.mixers) for block in blocks)
        self._mixers = {mixer.block: mixer for mixer in mixers if mixer}  # only in a decode step
        self.calls: Counter[Hashable] = Counter()  # of each variant
        # On a CPU the sampler's block is tuned for decode steps, and a long prefill runs eagerly.
        self._most_tokens = FEW_ROWS if role == "sampler" and self.like.is_cpu else None
        self._kinds = {block: _kind(block) for block in blocks}
        self._trained: dict[nn.Module, list[Tensor]] = {
            block: [tensor for tensor in block.parameters() if tensor.requires_grad]
            for block in blocks
        }
        self._forward = torch.compile(_forward, fullgraph=True, options=_OPTIONS)

    @contextmanager
    def compiled(self, rechecks: bool = True, step: StepRecurrence | None = None) -> Iterator[None]:
        """For one pass. A check reads from the device, so a CUDA graph cannot have `rechecks`."""
        known = [*self.layers, *(self._mixers if step else ())]
        blocks = [block for block in known if "forward" not in vars(block)]  # not skipped
        for block in blocks:
            vars(block)["forward"] = partial(self._run, block, rechecks, step, [])
        try:
            yield
        finally:
            for block in blocks:
                vars(block).pop("forward", None)

    def _run(
        self,
        block: nn.Module,
        rechecks: bool,
        step: StepRecurrence | None,
        chosen: list[Forward],
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`chosen` remembers the path, since a recomputation must take the same."""
        if chosen:
            return chosen[0](hidden_states)

        mixer = self._mixers.get(block)

        def eager(hidden: Tensor) -> Any:
            if not (mixer and step):
                return _forward(block, hidden, args, kwargs)
            with mixing_within([mixer], step):
                return _forward(block, hidden, args, kwargs)

        chosen.append(eager)
        tokens = hidden_states.shape[1]  # torch.compile would make another variant for just 1
        if (
            self.failed
            or "attend" not in kwargs
            or not 2 <= tokens <= (self._most_tokens or tokens)
        ):
            return eager(hidden_states)
        learns = torch.is_grad_enabled() and bool(
            hidden_states.requires_grad or self._trained[block]
        )
        compiled: Forward
        if mixer and step:
            forward = partial(self._step, block, (None,) * len(args))
            compiled = partial(step.whole_block, mixer, forward, kwargs=kwargs)
        else:
            compiled = self._bind(block, learns, args, kwargs)
        variant = self._kinds[block], learns, self.switch.active
        try:
            with _lock, allowing_compilations(_MOST_VARIANTS):
                if self._is_due(variant, rechecks):
                    began = perf_counter()
                    trained = self._trained[block] if learns else None
                    own, plain = _repeatable([compiled, eager], step if mixer else None)
                    _check(own, plain, hidden_states, trained)
                    logger.info("a compiled block was checked in %.1f s", perf_counter() - began)
                output = compiled(hidden_states)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers fail in many ways
            logger.info("compiling failed", exc_info=True)
            self.failed, cause = True, first_line(getattr(error, "inner_exception", error))
            notices.post(
                f"The {self.role} goes on without torch.compile, which costs only speed: {cause}"
            )
            return eager(hidden_states)
        chosen[0] = compiled
        return output

    def _is_due(self, variant: Hashable, rechecks: bool) -> bool:
        """Counts the call."""
        if variant in self.calls and not rechecks:
            return False
        self.calls[variant] += 1
        return self.calls[variant] in _CHECKED_CALLS

    def _step(
        self,
        block: nn.Module,
        args: tuple[None, ...],
        hidden: Tensor,
        kwargs: dict[str, Any],
        state: list[Tensor],
    ) -> Any:
        usual, least, most = _USUAL_ROWS, 2, self._most_tokens
        if hidden.dtype == torch.float32 and len(hidden) < _CONVOLUTION_ROWS:
            usual, most = _CONVOLUTION_ROWS // 2, _CONVOLUTION_ROWS - 1
        elif hidden.dtype == torch.float32:
            least = _CONVOLUTION_ROWS
        for tensor in hidden, *state, self.switch.slots:
            assert tensor is not None
            mark_dynamic(tensor, 0, usual, most, least)
        return self._forward(block, hidden, args, kwargs)

    def _bind(
        self, block: nn.Module, learns: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Forward:
        layer, kwargs = self.layers[block], dict(kwargs)
        kernel = kwargs.pop("attend").kernel(layer, self.like)
        kwargs["attention_kernel"] = kernel if learns else _OpaqueKernel.of(kernel)

        def compiled(hidden: Tensor) -> Any:
            if learns and not hidden.requires_grad:  # or the lowest block would be another variant
                hidden = hidden.detach().requires_grad_()
            others = *args, *kwargs.values(), self.switch.slots
            _mark_tokens(hidden, others, self._most_tokens)
            with torch.set_grad_enabled(learns):
                return self._forward(block, hidden, args, kwargs)

        return compiled


def _forward(block: Any, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(block).forward(block, hidden, *args, **kwargs)


def _repeatable(forwards: list[Forward], step: StepRecurrence | None) -> list[Forward]:
    """Each takes two steps, so that its new recurrent state counts, and then puts the old back."""
    if not step:
        return forwards
    restore = step.states.snapshot(step.slots)

    def call(forward: Forward, hidden: Tensor) -> Any:
        try:
            forward(hidden)
            return forward(hidden)
        finally:
            restore(None)

    return [partial(call, forward) for forward in forwards]


def _kind(block: nn.Module) -> int:
    """Equal for blocks that one compilation serves."""
    layers = (vars(module).get("probed_layer") for module in block.modules())
    shapes = [tensor.shape for tensor in block.parameters()]
    windows = [layer.window for layer in layers if layer]
    return hash((*map(type, block.modules()), *shapes, *windows))


def _mark_tokens(hidden: Tensor, others: tuple[Any, ...], most: int | None) -> None:
    """Mark the sizes that vary: each input's axis of tokens, and the lengths in a kernel."""
    tokens, usual = hidden.shape[1], _USUAL_ROWS if most else _USUAL_TOKENS
    for given in hidden, *others:
        for tensor in given if isinstance(given, tuple) else (given,):
            if not (isinstance(tensor, Tensor) and tensor.dim()):
                continue
            if isinstance(given, FlashKernel):
                mark_dynamic(tensor, 0, usual)
            elif tokens in tensor.shape:
                mark_dynamic(tensor, tensor.shape.index(tokens), usual, most)


class _OpaqueKernel(NamedTuple):
    """Any `Kernel` as one operator with no gradient. It may write to a KV cache."""

    kernel: Tensor  # a handle

    @classmethod
    def of(cls, kernel: Kernel) -> "_OpaqueKernel":
        return cls(handle(kernel))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return torch.ops.ray_rlhf.attention(query, key, value, self.kernel, scale)


# `custom_op` would add several layers of Python to each call.
_OPERATOR = "ray_rlhf::attention"
torch.library.define(
    _OPERATOR, "(Tensor q, Tensor k, Tensor v, Tensor kernel, float scale) -> Tensor"
)


@torch.library.impl(_OPERATOR, "default")
def _attend(query: Tensor, key: Tensor, value: Tensor, kernel: Tensor, scale: float) -> Tensor:
    return content_of(kernel)(query, key, value, scale).to(value.dtype).contiguous()


@torch.library.register_fake(_OPERATOR)
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _check(compiled: Forward, eager: Forward, hidden: Tensor, trained: list[Tensor] | None) -> None:
    """Raise if the two differ by much more than rounding the block's input moves the eager one.

    The median token counts, since rounding may send a few to other experts.
    """
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
    step, hidden = max(torch.finfo(hidden.dtype).eps, 1e-5), hidden.detach()

    def results(forward: Forward, given: Tensor) -> list[Tensor]:
        given = given.detach().requires_grad_(trained is not None)
        output = tree_leaves(forward(given))[0]
        found = [output.detach().float() - hidden]
        if trained is not None:
            own, *rest = torch.autograd.grad(output, [given, *trained], noise, allow_unused=True)
            used = [gradient.flatten() for gradient in rest if gradient is not None]
            found += [own.float(), *([torch.cat(used)] if used else [])]
        return found

    def size(values: Tensor) -> Tensor:
        return values.norm(dim=-1).median()

    with saving_plainly():
        found, right = results(compiled, hidden), results(eager, hidden)
        rounded = results(eager, hidden + hidden * noise * step)
    for own, plain, moved in zip(found, right, rounded, strict=True):
        limit = 4 * size(moved - plain) + step**0.5 / 8 * size(plain)
        if limit.isfinite() and not size(own - plain) <= limit:
            raise RuntimeError("its result differs from the eager block's")
