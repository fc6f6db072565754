"""torch's private APIs."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

CAST = torch.ops.aten._to_copy.default  # what `Tensor.to` becomes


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


def cpu_supports(feature: Literal["avx2", "avx512", "avx512_bf16", "amx_tile"]) -> bool:
    return getattr(torch.cpu, f"_is_{feature}_supported")()


def onednn_prepack(weight: Tensor, rows: int) -> Tensor:
    """A copy of the weight in oneDNN's blocked format, for inputs of about this many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by oneDNN, without a gradient. The weight may be prepacked."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def onednn_addmm(added: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`added + F.linear(x, weight)`, rounded only once. `added` has the result's shape."""
    operator = torch.ops.mkldnn._linear_pointwise.binary
    return operator(x.contiguous(), added.contiguous(), weight, None, "add")


def cpu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """A CPU's `scaled_dot_product_attention`, and the log-sum-exp of each query's scores."""
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=bias, scale=scale
    )


def softmax_backward(upstream: Tensor, weights: Tensor) -> Tensor:
    """The gradient of the scores, for `weights` that are their softmax over the last axis."""
    return torch.ops.aten._softmax_backward_data(upstream, weights, -1, weights.dtype)


def mark_dynamic(
    tensor: Tensor, axis: int, usual: int, most: int | None = None, least: int = 2
) -> None:
    """Have torch.compile serve any size of this axis up to `most`, and tune for the `usual` one."""
    bounds = {"min": least, "max": most} if most else {}
    # torch would keep an axis's earlier bounds too, and take any one of them.
    earlier: set[Any] = getattr(tensor, "_dynamo_dynamic_range", set())
    earlier -= {marked for marked in earlier if marked.dim == axis}
    torch._dynamo.mark_dynamic(tensor, axis, hint_override=usual, **bounds)


def build_cpp_kernel(argument_types: list[str], source: str) -> Callable[..., None]:
    """The source's function `kernel`, built and cached as Inductor's own are. A pointer takes a
    tensor.
    """
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(argument_types, source)


def allowing_compilations(count: int) -> AbstractContextManager[None]:
    """In the block, torch.compile makes up to this many variants of a function, and not 8."""
    return torch._dynamo.config.patch(recompile_limit=count)


def handle(content: object) -> Tensor:
    """A tensor that carries a Python object into a custom operator, unseen by torch.compile.

    The object lives as long as the tensor's memory, so autograd can save it too.
    """
    tensor = torch.empty((), dtype=torch.uint8, device="cpu")
    vars(tensor.untyped_storage())["content"] = content
    return tensor


def content_of(handle: Tensor) -> Any:
    return vars(handle.untyped_storage())["content"]


def saving_plainly() -> AbstractContextManager[None]:
    """For a side calculation within a pass that recomputes or compresses its activations."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def data_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that start at the same memory, until that memory is written to."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), tensor._version


def mutates(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return operator._schema.is_mutable


@contextmanager
def skipping_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In the block, calling one of the modules runs its `forward` and none of its hooks."""
    modules = list(modules)
    for module in modules:
        module._compiled_call_impl = module.forward
    try:
        yield
    finally:
        for module in modules:
            module._compiled_call_impl = None
