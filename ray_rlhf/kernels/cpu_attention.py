"""`paged_attention` in C++, for a compiled sampler on a CPU. Inductor's toolchain builds it."""

from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files

import torch
from torch import Tensor

from ray_rlhf.core.internals.torch import build_cpp_kernel
from ray_rlhf.kernels.paged_attention import PAGE, LayerSizes, compare_with_plain
from ray_rlhf.kernels.self_check import SelfCheck

_C_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16", torch.float16: "at::Half"}


def serves(layer: LayerSizes, like: Tensor) -> bool:
    sizes = layer.heads, layer.kv_heads, layer.key_width, layer.value_width
    return like.is_cpu and check.passes(*sizes, like.dtype, like.device)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    positions: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """As the operator of this name. The cache, `table` and `positions` must be contiguous."""
    (rows, heads, key_width), (kv_heads, pages, _, value_width) = query.shape, values.shape
    output = query.new_empty(rows, heads, value_width)
    new = query.contiguous(), key.contiguous(), value.contiguous()
    kernel = _built(heads, kv_heads, key_width, value_width, keys.dtype)
    kernel(*new, keys, values, table, positions, output, *table.shape, pages * PAGE, window, scale)
    return output


@cache
def _built(
    heads: int, kv_heads: int, key_width: int, value_width: int, dtype: torch.dtype
) -> Callable[..., None]:
    kind = _C_TYPES[dtype]
    sizes = dict(HEADS=heads, KV_HEADS=kv_heads, KEY_WIDTH=key_width, VALUE_WIDTH=value_width)
    lines = ["#include <torch/csrc/inductor/cpp_prefix.h>", f"using T = {kind};"]
    lines += [
        f"constexpr int64_t {name} = {size};" for name, size in (sizes | {"PAGE": PAGE}).items()
    ]
    lines.append(files(__package__).joinpath("cpu_attention.cpp").read_text())
    pointers = [*[f"{kind}*"] * 5, "int32_t*", "int64_t*", f"{kind}*"]
    return build_cpp_kernel([*pointers, *["int64_t"] * 4, "float"], "\n".join(lines))


check = SelfCheck("C++ kernel for paged attention", partial(compare_with_plain, paged_attention))
