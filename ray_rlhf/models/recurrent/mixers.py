"""A hybrid's mixers: the modules that keep a convolution's or a recurrence's state in the cache.

They are found by watching the model fill its own cache, and are then called through the same
interface with states of ours.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ray_rlhf.core.internals.transformers import StateKey, StateLayer, layer_states
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.recurrent.fused import with_cpu_kernels

State = dict[StateKey, Tensor]  # each [rows, ...]


@dataclass(frozen=True, eq=False)
class Mixer:
    module: nn.Module
    block: nn.Module
    cache_argument: str
    layers: int  # of the model's cache
    like: State  # one row's, on the meta device
    # Its linear layers that read its input, and the one that gives its output, by their names.
    first_layers: tuple[str, ...]
    last_layer: str | None
    continues: bool = True  # from a state by several tokens at once, and not only by one
    block_argument: str | None = None  # under which its block takes the cache

    def __call__(
        self, hidden: Tensor, state: State, stand_ins: dict[str, Any] | None = None
    ) -> tuple[Tensor, State]:
        """[rows, tokens, width], and the state after it. Without a state, the rows start here.

        A single token may change `state` in place. `stand_ins` replace the children of those names.
        """
        module = object.__new__(type(self.module))
        vars(module).update(vars(self.module), **stand_ins or {})
        cache = self.cache_of(state)
        with with_cpu_kernels():
            output = type(module).forward(module, hidden, **{self.cache_argument: cache})
        return output, layer_states(cache.layers[0])

    def cache_of(self, state: State) -> hf.Cache:
        """It has the same layer under every number."""
        layer = StateLayer(state, 1 + max(number for _, number in self.like))
        return hf.Cache(layers=[layer] * self.layers)


# How a pass runs a mixer: [1, tokens, width] -> the same.
Recurrence = Callable[[Mixer, Tensor], Tensor]


@contextmanager
def mixing(mixers: Sequence[Mixer], recurrence: Recurrence | None) -> Iterator[None]:
    """In the context, the mixers run by `recurrence`, also when their block is recomputed later."""

    def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        assert recurrence
        with mixing_within([mixer for mixer in mixers if mixer.block is block], recurrence):
            return type(block).forward(block, *args, **kwargs)

    blocks = {mixer.block for mixer in mixers if recurrence and "forward" not in vars(mixer.block)}
    with _replacing({block: partial(run_block, block) for block in blocks}):
        yield


def mixing_within(mixers: Sequence[Mixer], recurrence: Recurrence) -> AbstractContextManager[None]:
    """The same, around one call of their block."""

    def mix(mixer: Mixer, *args: Any, **kwargs: Any) -> Tensor:
        return recurrence(mixer, _input(args, kwargs))

    return _replacing({mixer.module: partial(mix, mixer) for mixer in mixers})


@contextmanager
def _replacing(forwards: dict[nn.Module, Any]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@torch.no_grad()
def find_mixers(model: hf.PreTrainedModel, ids: Tensor) -> list[Mixer]:
    """Empty unless the model's cache has recurrent layers. `ids` are one row of a few tokens."""
    if not _has_recurrent_layers(model.config):
        return []
    calls: dict[nn.Module, list[_Call]] = {}
    mixers: list[Mixer] = []
    claimed: set[tuple[int, StateKey]] = set()

    def after(block: nn.Module, module: nn.Module, *seen: Any) -> None:
        """Inner modules end first, so a new state belongs to the innermost that had the cache."""
        call = _Call(*seen)
        calls.setdefault(module, []).append(call)
        for argument, cache in call.kwargs.items():
            if module is block and isinstance(cache, hf.Cache):
                mixers[:] = [
                    replace(one, block_argument=argument) if one.block is block else one
                    for one in mixers
                ]
            states = {
                (number, key): tensor
                for number, layer in enumerate(cache.layers if isinstance(cache, hf.Cache) else ())
                for key, tensor in layer_states(layer).items()
                if (number, key) not in claimed
            }
            if states and not any(isinstance(layer, StateLayer) for layer in cache.layers):
                claimed.update(states)
                like = {key: one[0].to("meta") for (_, key), one in states.items()}
                outer = _outer_layers(module, calls)
                mixer = Mixer(module, block, argument, len(cache.layers), like, *outer)
                # Now, while a sharded block has its weights.
                continues = _reads_its_state(mixer, _input(call.args, call.kwargs))
                mixers.append(replace(mixer, continues=continues))

    with ExitStack() as hooks:
        for block in decoder_blocks(model):
            for module in block.modules():
                hook = module.register_forward_hook(partial(after, block), with_kwargs=True)
                hooks.enter_context(hook)
        model(input_ids=ids, use_cache=True)
    return mixers


def state_bytes(mixers: Sequence[Mixer]) -> int:
    """Of one row."""
    return sum(tensor.nbytes for mixer in mixers for tensor in mixer.like.values())


def _has_recurrent_layers(config: hf.PretrainedConfig) -> bool:
    try:
        layers = hf.DynamicCache(config=config).layers
    except (AttributeError, KeyError, TypeError, ValueError):  # it has a cache of its own, or none
        return False
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)


def _reads_its_state(mixer: Mixer, hidden: Tensor) -> bool:
    """Mamba's scan starts from zeros whatever it is given. In 16 bits a probe might miss that."""

    def output(value: float) -> Tensor:
        state = {
            key: torch.full((1, *like.shape), value * (key[0] == "recurrent"), dtype=like.dtype)
            for key, like in mixer.like.items()
        }
        return mixer(hidden, {key: one.to(hidden.device) for key, one in state.items()})[0]

    recurs = any(kind == "recurrent" for kind, _ in mixer.like)
    return not recurs or hidden.is_meta or not (output(0) == output(100)).all()


def _outer_layers(
    module: nn.Module, calls: dict[nn.Module, list[_Call]]
) -> tuple[tuple[str, ...], str | None]:
    own, first, last = calls[module][-1], list[str](), None
    names = {child: name for name, child in module.named_children()}
    for child, (call, *again) in calls.items():  # in the order of their calls
        if child in names and hasattr(child, "in_features") and call.args and not again:
            if call.args[0] is _input(own.args, own.kwargs):
                first.append(names[child])
            elif call.output is own.output:
                last = names[child]
    return tuple(first), last


def _input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]
