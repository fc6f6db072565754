"""Tensors that are computed only when they are read, so that a model can be handled piecemeal.

transformers renames, stacks and splits a checkpoint's tensors as it loads or saves a model. Given
lazy ones, it does all that without reading a weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ray_rlhf.core.internals.torch import CAST, DispatchTensor, mutates, tree_map_only

# The pieces of the tensor that was last split, which are likely to be read one after another.
Pieces = dict[object, Any]


class ChangedInPlace(Exception):
    """A lazy tensor has no data to change."""


class LazyTensor(DispatchTensor):
    """It has the shape and dtype of `like`, and no data. An operation gives another lazy tensor."""

    compute: Callable[[Pieces], Tensor]
    narrower: "LazyTensor | None"  # the same values in fewer bits
    codes: Callable[[], Any] | None  # gives the checkpoint's own `QuantizedWeight`, to compute with

    def __new__(cls, like: Tensor, compute: Callable[[Pieces], Tensor]) -> Self:
        self = cls.without_data(like)
        self.compute, self.narrower, self.codes = compute, None, None
        return self

    @classmethod
    def dispatch(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if mutates(op):
            raise ChangedInPlace(op)
        first, casts = args[0], op is CAST
        if casts and first.narrower is not None:  # no need to widen it on the way
            args, kwargs = (first.narrower,), {"dtype": first.dtype} | kwargs

        def compute(pieces: Pieces) -> Any:
            inputs, options = tree_map_only(cls, partial(read, pieces=pieces), (args, kwargs))
            return op(*inputs, **options)

        def piece(number: int, pieces: Pieces) -> Tensor:
            if compute not in pieces:
                found = compute(pieces)
                pieces.clear()
                pieces[compute] = found
            return pieces[compute][number]

        try:
            inputs, options = tree_map_only(Tensor, _on_meta, (args, kwargs))
            like = op(*inputs, **options | ({"device": "meta"} if "device" in options else {}))
        except (NotImplementedError, RuntimeError):  # such as `equal`, which needs the values
            return compute({})
        if not isinstance(like, Tensor):
            return [cls(part, partial(piece, number)) for number, part in enumerate(like)]
        result = cls(like, compute)
        if casts and like.itemsize > first.itemsize:
            result.narrower = args[0]
        elif op is torch.ops.aten.detach.default:
            result.narrower = first.narrower
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            result.codes = first.codes
        return result


def read(tensor: Tensor, pieces: Pieces | None = None) -> Tensor:
    """A lazy tensor's values, on the CPU. Any other tensor is returned as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    return tensor.compute({} if pieces is None else pieces)


def stored_codes(tensor: Tensor) -> Callable[[], Any] | None:
    """What reads the codes that a matrix is stored in, if it is to stay in those."""
    return tensor.codes if isinstance(tensor, LazyTensor) else None


def transformed(tensor: Tensor, change: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    """`change(tensor)`, which keeps its shape, in this dtype. It is lazy if the tensor is."""
    if not isinstance(tensor, LazyTensor):
        return change(tensor).to(tensor.device, dtype)
    like = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return LazyTensor(like, lambda pieces: change(read(tensor, pieces)).to("cpu", dtype))


def replace_tensors(model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Put `change(tensor)` in place of each parameter and buffer. Tied ones stay tied."""
    names: dict[int, list[str]] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            names.setdefault(id(tensor), []).append(name)
    for aliases in names.values():
        owners = [name.rpartition(".") for name in aliases]
        old = getattr(model.get_submodule(owners[0][0]), owners[0][2])
        if (new := change(old)) is not old and isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=False)
        for path, _, attribute in owners:
            setattr(model.get_submodule(path), attribute, new)


def set_parameter(model: nn.Module, path: str, tensor: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, nn.Parameter(tensor, requires_grad=False))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
