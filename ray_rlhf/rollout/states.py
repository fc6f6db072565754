"""The memory of a hybrid's recurrent states: a slot for each row, beside its pages.

Like the KV cache it never moves, so CUDA graphs outlive any batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ray_rlhf.models.recurrent.mixers import Mixer, State


def slots_for(rows: int) -> int:
    """Some more are for prompts and for paused episodes, and padding rows write to slot 0."""
    return rows + max(2, rows // 4) + 1


class StateCache:
    """It is not filled, so on a CPU a slot takes no memory until it is used."""

    def __init__(self, mixers: Sequence[Mixer], rows: int, device: torch.device) -> None:
        self.slots, self.device = slots_for(rows) if mixers else 0, device
        self._stores = {
            mixer: {
                key: torch.empty(self.slots, *like.shape, dtype=like.dtype, device=device)
                for key, like in mixer.like.items()
            }
            for mixer in mixers
        }
        self._tensors = [tensor for state in self._stores.values() for tensor in state.values()]
        self.erase([0])

    def read(self, mixer: Mixer, numbers: list[int] | Tensor) -> State:
        slots = self._index(numbers)
        return {key: store.index_select(0, slots) for key, store in self._stores[mixer].items()}

    def write(self, mixer: Mixer, numbers: list[int] | Tensor, state: State) -> None:
        slots = self._index(numbers)
        for key, store in self._stores[mixer].items():
            store.index_copy_(0, slots, state[key].to(store.dtype))

    def erase(self, slots: Sequence[int]) -> None:
        """For a row that has read no token yet."""
        for store in self._tensors:
            for slot in slots:
                store[slot].zero_()

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the first slot of each pair into the second."""
        if pairs:
            sources, targets = (self._index(list(slots)) for slots in zip(*pairs, strict=True))
            for store in self._tensors:
                store.index_copy_(0, targets, store.index_select(0, sources))

    def snapshot(self, numbers: list[int] | Tensor) -> Callable[[list[int] | None], None]:
        """Returns a function that puts back these slots' states, or those at some of the places."""
        slots = self._index(numbers) if self._tensors else torch.empty(0)
        saved = [store.index_select(0, slots) for store in self._tensors]

        def restore(places: list[int] | None) -> None:
            for store, own in zip(self._tensors, saved, strict=True):
                some = slice(None) if places is None else self._index(places)
                store.index_copy_(0, slots[some], own[some])

        return restore

    def _index(self, numbers: list[int] | Tensor) -> Tensor:
        if isinstance(numbers, Tensor):
            return numbers
        return torch.tensor(numbers, dtype=torch.long).to(self.device)
