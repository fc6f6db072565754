"""The kernels that a mixer runs in place of transformers' PyTorch code.

transformers takes fused ones if they are installed. Each kind of call is then first compared with
its own code, on the run's tensors. If the kernel fails or differs, the user is told, and that code
runs in its place. Where none is installed, our passes on a CPU use `kernels.cpu_recurrence`.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ray_rlhf.core import notices
from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.torch import saving_plainly, tree_leaves, tree_map_only
from ray_rlhf.core.internals.transformers import plain_version
from ray_rlhf.kernels import cpu_recurrence

_TOLERANCE = 0.05  # of the norm. The kernels multiply in 16 bits or TF32, whatever the dtype
_FOR_A_CPU: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": cpu_recurrence.gated_delta_rule,
    "torch_recurrent_gated_delta_rule": cpu_recurrence.gated_delta_rule,
    "causal_conv1d_update": cpu_recurrence.causal_conv1d_update,
}
_is_our_pass = ContextVar("is_our_pass", default=False)


def choose_kernels(model: nn.Module) -> None:
    """From now on, in this process."""
    for module, name, function in _model_functions(model):
        if plain := plain_version(function):
            setattr(module, name, _Checked(name, function, plain))
        elif name in _FOR_A_CPU and not isinstance(function, _Checked | partial):
            setattr(module, name, partial(_ours_on_a_cpu, _FOR_A_CPU[name], function))


@contextmanager
def with_cpu_kernels() -> Iterator[None]:
    """Outside the block a model runs transformers' own code, which the probe compares ours with."""
    token = _is_our_pass.set(True)
    try:
        yield
    finally:
        _is_our_pass.reset(token)


@contextmanager
def without_fused_kernels(model: nn.Module) -> Iterator[None]:
    """In the block, the model runs transformers' PyTorch code in their place."""
    with ExitStack() as undo:
        for module, name, function in _model_functions(model):
            plain = function.plain if isinstance(function, _Checked) else plain_version(function)
            if plain:
                setattr(module, name, plain)
                undo.callback(setattr, module, name, function)
        yield


def has_fused_kernels(module: nn.Module) -> bool:
    functions = vars(sys.modules[type(module).__module__]).values()
    return any(isinstance(function, _Checked) for function in functions)


def _ours_on_a_cpu(
    ours: Callable[..., Any], usual: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any
) -> Any:
    takes_ours = not torch.compiler.is_compiling() and _is_our_pass.get() and first.is_cpu
    return (ours if takes_ours else usual)(first, *args, **kwargs)


def _model_functions(model: nn.Module) -> list[tuple[ModuleType, str, Any]]:
    """Every name in the Python modules that define the model's layers."""
    modules = {sys.modules[type(own).__module__] for own in model.modules()}
    return [(module, name, value) for module in modules for name, value in vars(module).items()]


class _Checked:
    def __init__(self, name: str, fused: Callable[..., Any], plain: Callable[..., Any]) -> None:
        self.name, self.fused, self.plain = name, fused, plain
        self.chosen: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        tensors = [one for one in given if isinstance(one, Tensor)]
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        kind = learns, *((tensor.device, tensor.dtype) for tensor in tensors)
        if kind not in self.chosen:
            cause = self._fault((args, kwargs), learns)
            if cause and self.plain not in self.chosen.values():
                notices.post(f"The fused {self.name} is not used, which costs only speed: {cause}")
            self.chosen[kind] = self.plain if cause else self.fused
        return self.chosen[kind](*args, **kwargs)

    def _fault(self, arguments: Any, learns: bool) -> str | None:
        with saving_plainly():
            plain = list(_results(self.plain, arguments, learns))
            try:
                pairs = list(zip(_results(self.fused, arguments, learns), plain, strict=True))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers fail in many ways
                return first_line(error)
        if all((own - right).norm() <= _TOLERANCE * right.norm() for own, right in pairs):
            return None
        return "its result differs from plain torch's"


def _results(function: Callable[..., Any], arguments: Any, learns: bool) -> Iterator[Tensor]:
    """Its outputs, the arguments, which it may have changed in place, and their gradients."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(learns and tensor.requires_grad)

    args, kwargs = copies = tree_map_only(Tensor, copied, arguments)
    outputs, inputs = (
        [one for one in tree_leaves(tree) if isinstance(one, Tensor)]
        for tree in (function(*args, **kwargs), copies)
    )
    gradients: Sequence[Tensor] = ()
    if learns:
        loss = torch.stack([output.float().square().sum() for output in outputs]).sum()
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return (tensor.detach().float() for tensor in (*outputs, *inputs, *gradients))
