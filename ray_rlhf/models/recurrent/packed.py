"""Running a mixer on a packed row, whose runs of tokens each start from a state of their own.

Its linear layers see the whole row once. Only the convolution and the scan take the runs apart, in
a few batches, with each run after the one that it continues.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ray_rlhf.models.lora.layers import AdapterSwitch
from ray_rlhf.models.recurrent.mixers import Mixer, State

SCAN_CHUNK = 64  # a scan works through this many tokens at a time, however few are left
_LEAST_FILLED = 0.75  # of a batch's chunks, by each of its runs


class StateRun(NamedTuple):
    """Consecutive tokens of one sequence. States are known by numbers."""

    tokens: int
    before: int | None  # the state that it starts from; None at the start of a sequence
    after: int | None  # where its last state is kept, if anything continues it


def token_by_token(runs: Sequence[StateRun]) -> list[StateRun]:
    """For a mixer that goes on from a state by only one token at a time."""
    steps = []
    for run in runs:
        if run.before is None:
            steps.append(run)
        else:
            steps += [StateRun(1, run.before, run.after)]
            steps += [StateRun(1, run.after, run.after)] * (run.tokens - 1)
    return steps


class States(Protocol):
    def read(self, mixer: Mixer, numbers: list[Any]) -> State: ...

    def write(self, mixer: Mixer, numbers: list[Any], state: State) -> None: ...


class PackedRecurrence:
    """A `Recurrence`. Without `states` it keeps its own for one pass, and is differentiable.

    A sampler gives its `switch`, which has an adapter for each token.
    """

    def __init__(
        self,
        runs: Sequence[StateRun],
        device: torch.device,
        states: States | None = None,
        switch: AdapterSwitch | None = None,
    ) -> None:
        self.states, self.switch = states, switch
        starts = list(accumulate((run.tokens for run in runs), initial=0))
        order, back, at = [], np.empty(starts[-1], dtype=np.int64), 0
        self.batches: list[list[StateRun]] = []
        self.sizes: list[int] = []
        for batch in _batches(runs):
            # The kernels for a single token have no gradient.
            width = max(runs[batch[0]].tokens, 2 if runs[batch[0]].after is None else 1)
            for number in batch:  # a shorter run repeats its last token, and that is dropped
                start, end = starts[number : number + 2]
                order.append(np.minimum(np.arange(start, start + width), end - 1))
                back[start:end], at = np.arange(at, at + end - start), at + width
            self.batches.append([runs[number] for number in batch])
            self.sizes.append(len(batch) * width)
        self.order, self.back = (
            torch.from_numpy(indices).to(device) for indices in (np.concatenate(order), back)
        )

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        module, states, outputs = mixer.module, self.states or _StatesOfPass(), []
        layers = {name: getattr(module, name) for name in mixer.first_layers}
        projected = {name: self._by_batch(layer(hidden)) for name, layer in layers.items()}
        last = {name: getattr(module, name) for name in [mixer.last_layer] if name}
        slots = self.switch.slots if self.switch else None
        own_slots = None if slots is None else self._by_batch(slots[None])
        for number, (runs, own) in enumerate(
            zip(self.batches, self._by_batch(hidden), strict=True)
        ):
            stand_ins = {
                name: _StandIn(layers[name], one[number]) for name, one in projected.items()
            }
            stand_ins |= {name: _StandIn(layer, None) for name, layer in last.items()}
            before, after = [run.before for run in runs], [run.after for run in runs]
            if self.switch and own_slots:
                self.switch.slots = own_slots[number].flatten()
            state = {} if before[0] is None else states.read(mixer, before)
            output, state = mixer(own, state, stand_ins)
            if after[0] is not None:
                states.write(mixer, after, state)
            outputs.append(output.flatten(0, 1))
        if self.switch:
            self.switch.slots = slots
        mixed = torch.cat(outputs).index_select(0, self.back)[None]
        return last[mixer.last_layer](mixed) if mixer.last_layer else mixed

    def _by_batch(self, packed: Tensor) -> list[Tensor]:
        """[1, tokens, ...] -> [runs, longest, ...] for each batch."""
        parts = packed[0].index_select(0, self.order).split(self.sizes)
        pairs = zip(parts, self.batches, strict=True)
        return [part.unflatten(0, (len(runs), -1)) for part, runs in pairs]


@dataclass(frozen=True)
class _StandIn:
    """For a layer that runs on the whole row: it gives its `output`, or else its input."""

    layer: nn.Module
    output: Tensor | None

    def __call__(self, given: Tensor) -> Tensor:
        return given if self.output is None else self.output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


class _StatesOfPass:
    def __init__(self) -> None:
        self.kept: dict[int, State] = {}

    def read(self, mixer: Mixer, numbers: list[Any]) -> State:
        rows = [self.kept[number] for number in numbers]
        return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}

    def write(self, mixer: Mixer, numbers: list[Any], state: State) -> None:
        for number, *row in zip(numbers, *state.values(), strict=True):
            self.kept[number] = dict(zip(state, row, strict=True))


def _batches(runs: Sequence[StateRun]) -> list[list[int]]:
    """Each has its longest run first. Runs whose last state is kept go only with equal ones."""
    depths: dict[int | None, int] = {}
    kept: defaultdict[tuple[int, bool, int], list[int]] = defaultdict(list)
    ending: defaultdict[bool, list[int]] = defaultdict(list)
    for number, run in enumerate(runs):
        if run.after is None:
            ending[run.before is None].append(number)
        else:
            depths[run.after] = depth = depths.get(run.before, -1) + 1
            kept[depth, run.before is None, run.tokens].append(number)
    batches = [kept[key] for key in sorted(kept)]
    for alike in ending.values():
        batches += _of_similar_size(alike, lambda number: runs[number].tokens)
    return batches


def _of_similar_size(numbers: list[int], tokens: Callable[[int], int]) -> list[list[int]]:
    batches: list[list[int]] = []
    least = math.inf
    for number in sorted(numbers, key=tokens, reverse=True):
        if (chunks := math.ceil(tokens(number) / SCAN_CHUNK)) < least:
            batches.append([])
            least = _LEAST_FILLED * chunks
        batches[-1].append(number)
    return batches
