"""A hybrid's decode step: one new token for each row, from that row's own state."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from ray_rlhf.core.internals.torch import tree_leaves, tree_map_only
from ray_rlhf.core.internals.transformers import layer_states
from ray_rlhf.models.recurrent.fused import has_fused_kernels
from ray_rlhf.models.recurrent.mixers import Mixer
from ray_rlhf.models.recurrent.packed import States


class StoredStates(States, Protocol):
    def snapshot(self, numbers: Any) -> Callable[[None], None]: ...


class StepRecurrence:
    """A `Recurrence` for a packed row of tokens whose states are in `slots`. It never syncs."""

    def __init__(self, states: StoredStates, slots: Any) -> None:
        self.states, self.slots = states, slots

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, state = mixer(hidden.transpose(0, 1), self.states.read(mixer, self.slots))
        self.states.write(mixer, self.slots, state)
        return output.transpose(0, 1)

    def whole_block(
        self,
        mixer: Mixer,
        forward: Callable[[Tensor, dict[str, Any], list[Tensor]], Any],
        hidden: Tensor,
        kwargs: dict[str, Any],
    ) -> Any:
        """Run the mixer's block with a cache of these rows' states, so that it can be compiled.

        `forward` takes the block's input, its other arguments, and the tensors of the state. Those
        arguments are only for attention. Every block has the number 0, so one compilation serves.
        """
        state, module = self.states.read(mixer, self.slots), vars(mixer.module)
        cache, number = mixer.cache_of(state), module["layer_idx"]
        given = dict.fromkeys(kwargs.keys() - {"attend"}) | {str(mixer.block_argument): cache}
        module["layer_idx"] = 0
        try:
            output = forward(hidden[0, :, None], dict(sorted(given.items())), tree_leaves(state))
        finally:
            module["layer_idx"] = number
        self.states.write(mixer, self.slots, layer_states(cache.layers[0]))
        return tree_map_only(Tensor, lambda own: own.transpose(0, 1), output)


def steps_as_a_whole(block: nn.Module, mixers: Sequence[Mixer]) -> Mixer | None:
    """The block's only mixer, if it has no attention either. Fused kernels cannot be traced."""
    own = [mixer for mixer in mixers if mixer.block is block]
    if len(own) != 1 or any("probed_layer" in vars(module) for module in block.modules()):
        return None
    mixer = own[0]
    has_cache = mixer.block_argument and "layer_idx" in vars(mixer.module)
    return mixer if has_cache and not has_fused_kernels(mixer.module) else None
