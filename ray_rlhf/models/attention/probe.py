"""Finding out whether a model gives the same states with our attention as with its own.

Attention amplifies rounding, so it is compared apart from the rest of the model. Each layer's
attention is compared on the same queries, keys and values. The rest is compared in a packed pass
that is handed the plain pass's attention outputs. There a hybrid's rows are cut into pieces, so its
mixers must go on from a state, by several tokens and by one.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.transformers import (
    attention_implementation,
    set_attention_implementation,
)
from ray_rlhf.models.attention.packed_batch import PackedBatch
from ray_rlhf.models.attention.registry import IMPLEMENTATION, Layer
from ray_rlhf.models.comparing import Comparer
from ray_rlhf.models.recurrent.mixers import Mixer, find_mixers, mixing
from ray_rlhf.models.recurrent.packed import PackedRecurrence, StateRun, token_by_token
from ray_rlhf.text.prefixes import Segment

logger = logging.getLogger(__name__)

_RECORDING = "ray_rlhf_recording_sdpa"
_WINDOW = 2  # a short sliding window, so that short rows reach past it
_CUTS = (2, 3, 6)  # of a hybrid's rows

Run = Callable[..., tuple[Tensor, Any]]


class Packing(NamedTuple):
    """The model's attention layers, and the longest row that our attention can serve."""

    layers: list[Layer]
    longest: float
    cause: str = ""  # why longer rows cannot be served
    by_design: bool = True  # the architecture needs that, so it is no fault of our kernels
    mixers: Sequence[Mixer] = ()


class _Unfit(Exception):
    """Our attention cannot serve the model. The message says why."""

    def __init__(self, cause: str, by_design: bool = True) -> None:
        super().__init__(cause)
        self.by_design = by_design


@dataclass(frozen=True)
class _Call:
    """One call of a model's attention function."""

    module: Any
    tensors: list[Tensor]  # queries, keys and values, each [rows, heads, tokens, width]
    mask: Tensor | None
    options: dict[str, Any]

    def plain(self) -> Tensor:
        """[rows, tokens, heads, width]"""
        sdpa = hf.AttentionInterface()["sdpa"]
        return sdpa(self.module, *self.tensors, self.mask, **self.options)[0]

    def packed(self, batch: PackedBatch) -> Tensor:
        """The same, by our attention."""
        tensors = [tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in self.tensors]
        ours = hf.AttentionInterface()[IMPLEMENTATION]
        output = ours(self.module, *tensors, None, attend=batch.attend, **self.options)[0]
        return output[0].unflatten(0, (len(self.tensors[0]), -1))


def _record(
    module: nn.Module, *tensors: Any, calls: list[_Call] | None = None, **options: Any
) -> tuple[Tensor, None]:
    call = _Call(module, list(tensors[:3]), tensors[3], options)
    if calls is not None:
        calls.append(call)
    return call.plain(), None


hf.AttentionInterface.register(_RECORDING, _record)
hf.AttentionMaskInterface.register(_RECORDING, sdpa_mask)


def probe_attention(
    model: hf.PreTrainedModel,
    run: Run,
    blocks: Sequence[nn.Module],
    text: Tensor,
    comparer: Comparer,
) -> Packing:
    """`text` has three rows of tokens. If the model packs, it is left with our attention."""
    config, text_config = model.config, model.config.get_text_config()
    if config.is_encoder_decoder:
        return Packing([], 0, "it is an encoder-decoder")
    if (own := attention_implementation(config)) not in ("sdpa", IMPLEMENTATION):
        return Packing([], 0, f"transformers runs it with {own} attention, and not SDPA")
    if getattr(text_config, "attn_temperature_tuning", False):  # only long rows would show that
        return Packing([], 0, "it counts positions itself, to tune its attention's temperature")
    window = getattr(text_config, "sliding_window", None)
    chunk = getattr(text_config, "attention_chunk_size", None)
    try:
        with ExitStack() as undo:
            undo.callback(set_attention_implementation, config, "sdpa")
            if window:
                text_config.sliding_window = _WINDOW
                undo.callback(setattr, text_config, "sliding_window", window)
            mixers = find_mixers(model, text[:1])
            modules = _Probe(model, run, blocks, comparer, mixers).check(text[:, :chunk])
    except torch.OutOfMemoryError:
        raise
    except _Unfit as unfit:
        return Packing([], 0, str(unfit), unfit.by_design)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        logger.info("the attention probe failed", exc_info=True)
        return Packing([], 0, f"it fails on packed rows ({first_line(error)})")
    set_attention_implementation(config, IMPLEMENTATION)
    for module in modules:
        if module.probed_layer.window:
            module.probed_layer = module.probed_layer._replace(window=window)
    layers = [module.probed_layer for module in modules]
    limits = [(math.inf, "")]
    if chunk:
        limits.append((chunk, "it attends in chunks of that length"))
    if window and not any(layer.window for layer in layers):
        limits.append((window, "its config has a sliding window that its masks do not show"))
    return Packing(layers, *min(limits), mixers=mixers)


@dataclass(frozen=True)
class _Probe:
    model: hf.PreTrainedModel
    run: Run
    blocks: Sequence[nn.Module]
    comparer: Comparer
    mixers: Sequence[Mixer]

    def check(self, text: Tensor) -> list[Any]:
        """The attention modules, each with its `probed_layer`. Raises `_Unfit`."""
        ids = text[:2]
        calls, plain = self._plain_pass(ids)
        packed = self._packed_pass(ids, calls)
        if not self.comparer.equal(packed, plain):
            self._check_rows_are_apart(text[[2, 1]], plain, packed)
        if fault := self.comparer.fault(packed, plain, lambda: self._plain_again(ids)):
            lost = "its recurrent state or " * bool(self.mixers)
            raise _Unfit(
                f"it ignores {lost}the positions of packed rows: its states differ {fault}"
            )
        if fault := self._attention_fault(calls, ids, torch.float32):
            raise _Unfit(f"its attention is not a plain causal softmax: it differs {fault}")
        dtype = self.comparer.dtype
        if dtype != torch.float32 and (fault := self._attention_fault(calls, ids, dtype)):
            raise _Unfit(f"our attention in {dtype} differs from SDPA {fault}", by_design=False)
        return [call.module for call in calls]

    def _check_rows_are_apart(
        self, other: Tensor, plain: list[Tensor], packed: list[Tensor]
    ) -> None:
        """With another first row, a recurrence would change the start of the second."""
        calls, other_plain = self._plain_pass(other)
        other_packed = self._packed_pass(other, calls)
        found, before, own, own_before = (
            states[-1][1:, :1].float() for states in (other_packed, packed, other_plain, plain)
        )
        # Other neighbours change a mixture's rounding in the plain pass too.
        if self.comparer.fault([found], [before], lambda: [before + own - own_before]):
            raise _Unfit("a layer carries state from token to token outside its cache")

    def _attention_fault(self, calls: list[_Call], ids: Tensor, dtype: torch.dtype) -> str | None:
        comparer, batch = replace(self.comparer, dtype=dtype), self._batch(ids)

        def changed(change: Callable[[Tensor], Tensor]) -> list[_Call]:
            return [replace(call, tensors=list(map(change, call.tensors))) for call in calls]

        def again() -> list[Tensor]:
            nudged = changed(lambda tensor: comparer.nudged(tensor.to(dtype)))
            return [call.plain().flatten(2) for call in nudged]

        cast = changed(lambda tensor: tensor.to(dtype))
        found = [call.packed(batch).flatten(2) for call in cast]
        return comparer.fault(found, [call.plain().flatten(2) for call in cast], again)

    def _plain_pass(self, ids: Tensor) -> tuple[list[_Call], list[Tensor]]:
        """The calls of attention, and the states: their tensors, and then the head's input."""
        calls: list[_Call] = []
        set_attention_implementation(self.model.config, _RECORDING)
        hidden, _ = self.run(input_ids=ids, use_cache=False, calls=calls)
        expected = max(len(calls), 1) if self.mixers else len(self.blocks)
        if not len(calls) == len({call.module for call in calls}) == expected:
            raise _Unfit(
                f"its {len(self.blocks)} blocks make {len(calls)} calls of transformers' attention "
                "interface, and not one each"
            )
        for number, call in enumerate(calls):
            query, key, value = call.tensors
            slides = call.mask is not None and not call.mask[0, 0, -1, 0]
            sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
            call.module.probed_layer = Layer(number, *sizes, _WINDOW if slides else None)
        return calls, _states([tensor for call in calls for tensor in call.tensors], hidden, ids)

    def _plain_again(self, ids: Tensor) -> list[Tensor]:
        with self.comparer.rounding_otherwise(self.blocks):
            return self._plain_pass(ids)[1]

    def _packed_pass(self, ids: Tensor, calls: list[_Call]) -> list[Tensor]:
        """The same states from a packed row, in which attention answers as it did in `calls`."""
        seen: list[Tensor] = []

        def observe(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> None:
            if mask is not None and mask.numel() > 1:  # it may hide keys only in longer rows
                raise _Unfit("it builds attention masks of its own")
            seen.extend((query, key, value))

        def attend(layer: Layer, *_: Any) -> Tensor:
            return calls[layer.number].plain().flatten(0, 1)[None]

        set_attention_implementation(self.model.config, IMPLEMENTATION)
        with mixing(self.mixers, self._in_pieces(ids)):
            hidden, _ = self.run(
                **self._batch(ids).inputs(attend), use_cache=False, observe=observe
            )
        return _states(seen, hidden, ids)

    def _batch(self, ids: Tensor) -> PackedBatch:
        return PackedBatch([Segment(None, tuple(row)) for row in ids.tolist()], self.model.device)

    def _in_pieces(self, ids: Tensor) -> PackedRecurrence | None:
        if not self.mixers:
            return None
        runs = [
            StateRun(end - start, row if start else None, row)
            for row in range(len(ids))
            for start, end in pairwise([0, *_CUTS, ids.shape[1]])
        ]
        continues = all(mixer.continues for mixer in self.mixers)
        return PackedRecurrence(runs if continues else token_by_token(runs), self.model.device)


def _states(by_head: list[Tensor], hidden: Tensor, ids: Tensor) -> list[Tensor]:
    """Each as [rows, tokens, width], whether the rows were packed or not."""
    states = [*(tensor.transpose(1, 2) for tensor in by_head), hidden]
    return [state.reshape(*ids.shape, -1) for state in states]
