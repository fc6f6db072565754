"""torch's private API for tensor subclasses that see every operation."""

from typing import Any, Self

import torch
from torch import Tensor


class DispatchTensor(Tensor):
    """A subclass defines the class method `dispatch`, which is called with each operation on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    dispatch: Any

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.dispatch(op, args, kwargs or {})

    @classmethod
    def without_data(cls, like: Tensor) -> Self:
        """It claims to be on the CPU."""
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype)


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def is_cast(op: Any) -> bool:
    return op is torch.ops.aten._to_copy.default
