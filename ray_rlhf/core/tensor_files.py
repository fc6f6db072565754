"""Producing a safetensors file in pieces. The library itself needs every tensor in memory."""

import json
from collections.abc import Callable, Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from ray_rlhf.core.records import PIECE_BYTES


def safetensors_pieces(
    tensors: Mapping[str, Tensor], read: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> Iterator[bytes]:
    """The file's bytes. `read` is called on each tensor just before it is written."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # which aligns them all
    dtypes = {dtype: _name_of(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
    entries, end = dict[str, object](__metadata__={"format": "pt"}), 0
    for name in names:
        one = tensors[name]
        span = end, (end := end + one.numel() * one.itemsize)
        entries[name] = {"dtype": dtypes[one.dtype], "shape": one.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in (name for name in names if tensors[name].numel()):
        flat = read(tensors[name]).detach().contiguous().view(-1).view(torch.uint8)
        yield from (piece.cpu().numpy().tobytes() for piece in flat.split(PIECE_BYTES))
        del flat


def _name_of(dtype: torch.dtype) -> str:
    empty = safetensors.torch.save({"tensor": torch.empty(0, dtype=dtype)})
    return json.loads(empty[8:])["tensor"]["dtype"]
