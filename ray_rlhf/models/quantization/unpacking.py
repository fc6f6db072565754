"""Showing a checkpoint that is stored quantised as a plain one, whose matrices are lazy."""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ray_rlhf.core.errors import InputError
from ray_rlhf.kernels.packed_matmul import BLOCK
from ray_rlhf.models.loading.lazy import LazyTensor
from ray_rlhf.models.quantization.formats import StoredFormat
from ray_rlhf.models.quantization.weights import QuantizedWeight

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the values of MXFP4, apart from their sign
# What follows a 4-bit weight's name in the names of its other tensors.
_STATE_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# Scales of activations, which are not quantised here, and a note on int8's layout.
_UNUSED = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".weight_format")


@dataclass(frozen=True)
class Unpacker:
    """A matrix's codes and its scales may lie in different files."""

    stored: StoredFormat
    dtype: torch.dtype  # of the unpacked matrices
    keeps_codes: bool
    transposed: Collection[str]  # the last names of layers that hold [inputs, outputs]
    names: Collection[str]  # of the tensors in all the files
    fetch: Callable[[str], Tensor]  # maps a stored tensor, and reads none of it yet

    def plain(self, name: str, mapped: Tensor) -> tuple[str, Tensor, list[str]] | None:
        """If this tensor holds codes: their matrix's name, the matrix, and its other tensors."""
        layer = name.removesuffix(".weight")
        if (state := f"{name}.quant_state.bitsandbytes__{self.stored.kind}") in self.names:
            parts = [state, *self._present(*(f"{name}.{part}" for part in _STATE_PARTS))]
            return name, self._four_bits(name, parts), parts
        if mapped.dtype == torch.int8 and (parts := self._present(f"{layer}.SCB")):
            return (
                name,
                self._of_codes(name, mapped.shape, partial(self._int8, name, *parts)),
                parts,
            )
        layer = name.removesuffix("_blocks")
        if layer != name and (parts := self._present(f"{layer}_scales")):
            experts, outputs, blocks, width = mapped.shape
            shape = experts, 2 * blocks * width, outputs
            return layer, self._lazy(shape, partial(self._mxfp4, name, *parts)), parts
        if mapped.dtype not in (*_FP8, torch.int8):
            return None
        layer = name.removesuffix(".weight")
        scales = f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight"
        if mapped.dtype not in _FP8 or not (parts := self._present(*scales)[:1]):
            raise InputError(
                f"the checkpoint has {name} in a layout of {self.stored.name} that cannot be "
                "read; give the 16-bit checkpoint"
            )
        return name, self._lazy(mapped.shape, partial(self._fp8, name, *parts)), parts

    @staticmethod
    def is_unused(name: str) -> bool:
        return name.endswith(_UNUSED)

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if name in self.names]

    def _lazy(self, shape: Collection[int], compute: Callable[[], Tensor]) -> LazyTensor:
        return LazyTensor(torch.empty(*shape, dtype=self.dtype, device="meta"), lambda _: compute())

    def _is_transposed(self, name: str) -> bool:
        return name.split(".")[-2] in self.transposed

    def _of_codes(
        self, name: str, shape: torch.Size, codes: Callable[[], QuantizedWeight]
    ) -> LazyTensor:
        """bitsandbytes stores every layer's matrix as [outputs, inputs]."""
        if self._is_transposed(name):
            matrix = self._lazy(shape[::-1], lambda: codes().matrix().T.contiguous())
        else:
            matrix = self._lazy(shape, lambda: codes().matrix())
        matrix.codes = codes if self.keeps_codes else None
        return matrix

    def _int8(self, name: str, scales: str) -> QuantizedWeight:
        codes = self.fetch(name)
        return QuantizedWeight(codes, (self.fetch(scales).float(),), self.dtype, codes.shape)

    def _four_bits(self, name: str, parts: list[str]) -> LazyTensor:
        state = json.loads(self.fetch(parts[0]).numpy().tobytes())
        if state["blocksize"] != BLOCK:
            raise InputError(
                f"the checkpoint has {name} in blocks of {state['blocksize']}, and only blocks of "
                f"{BLOCK} can be read; give the 16-bit checkpoint"
            )
        shape = torch.Size(state["shape"])

        def codes() -> QuantizedWeight:
            own, levels, *nested = map(self.fetch, parts[1:])
            scales: tuple[Tensor, ...] = own, levels
            if nested:
                outer, own_levels = nested
                scales = own, levels, own_levels, outer, torch.tensor(state["nested_offset"])
            packed = self.fetch(name).view(torch.uint8).view(-1, 1)  # FSDP stores them as floats
            return QuantizedWeight(packed, scales, self.dtype, shape, self.stored.kind == "fp4")

        return self._of_codes(name, shape, codes)

    def _fp8(self, name: str, scales_name: str) -> Tensor:
        """A scale serves a block, a row, one expert's matrix or the whole tensor."""
        codes, scales = self.fetch(name), _as_floats(self.fetch(scales_name))
        scales = scales.view(*scales.shape, *[1] * (codes.dim() - scales.dim()))
        scales = scales.expand(*codes.shape[:-2], -1, -1)
        result = torch.empty(codes.shape, dtype=self.dtype)
        for matrix, own, grid in zip(*map(_matrices, (result, codes, scales)), strict=True):
            for axis, size in enumerate(own.shape):
                block = self.stored.block[axis] if self.stored.block else size
                if math.ceil(size / block) != grid.shape[axis]:  # the last block may be partial
                    block = size // grid.shape[axis]
                grid = grid.repeat_interleave(block, axis).narrow(axis, 0, size)
            matrix.copy_(own.float().mul_(grid))
        return result

    def _mxfp4(self, name: str, scales_name: str) -> Tensor:
        """A byte has two codes, and each block of 32 inputs has a power of two as its scale."""
        codes, scales = self.fetch(name), self.fetch(scales_name)
        levels = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        experts, outputs, blocks, width = codes.shape
        result = torch.empty(experts, 2 * blocks * width, outputs, dtype=self.dtype)
        for matrix, own, powers in zip(result, codes, scales, strict=True):
            values = levels[torch.stack([own & 15, own >> 4], -1).flatten(-2).int()]
            matrix.copy_(values.mul_(_as_floats(powers)[..., None]).flatten(1).T)
        return result


def _as_floats(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are exponents."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _matrices(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, *tensor.shape[-2:])
