"""Finding out which of a model's modules a pass over text uses, from its config alone.

The pass runs on a twin on the meta device, so it reads no weights, and a skeleton gets the same
answer as a loaded model.
"""

import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf.core.errors import first_line
from ray_rlhf.core.internals.torch import TorchDispatchMode, mutates, tree_leaves, tree_map_only
from ray_rlhf.core.internals.transformers import set_attention_implementation

logger = logging.getLogger(__name__)

_TOKENS = 4
_SMALL = 2**15  # elements


@dataclass(frozen=True)
class Trace:
    """Modules, by their names in the model."""

    blocks: str | None  # the list of decoder blocks
    special: frozenset[str]  # linear layers that do more than multiply, such as some routers
    idle: frozenset[str] = frozenset()  # they never run, and nothing reads their tensors
    read: frozenset[str] = frozenset()  # linear layers whose weight another module reads
    bypassed: frozenset[str] = frozenset()  # those of `read` that are never called


_traces: dict[tuple[type, str], Trace] = {}


def trace(model: hf.PreTrainedModel) -> Trace:
    key = type(model), model.config.to_json_string(use_diff=False)
    if key not in _traces:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            _traces[key] = _trace(_meta_twin(model))
    return _traces[key]


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def _meta_twin(model: hf.PreTrainedModel) -> hf.PreTrainedModel:
    config = deepcopy(model.config)
    set_attention_implementation(config, "eager")
    with torch.device("meta"):
        twin = type(model)(config)
    twin.set_experts_implementation("eager")
    return twin.float().eval()


def _trace(twin: hf.PreTrainedModel) -> Trace:
    names = {module: name for name, module in twin.named_modules()}
    plain = [module for module in names if is_linear(module) and _only_multiplies(module)]
    special = frozenset(names[module] for module in set(filter(is_linear, names)).difference(plain))
    try:
        called, tensors = _run(twin, plain)
    except Exception as error:  # a model's own code fails in many ways; `Backbone` then decides
        logger.info("%s cannot be traced: %s", type(twin).__name__, first_line(error))
        return Trace(_blocks(twin, frozenset()), special)
    read = {
        module for module in names if tensors & {*module.parameters(False), *module.buffers(False)}
    }
    used = called | read | set(_unrouted(twin, called))
    idle = frozenset(name for module, name in names.items() if used.isdisjoint(module.modules()))
    read.intersection_update(plain)
    read_names, bypassed = (frozenset(map(names.__getitem__, one)) for one in (read, read - called))
    return Trace(_blocks(twin, idle), special, idle, read_names, bypassed)


def _run(twin: hf.PreTrainedModel, plain: list[Any]) -> tuple[set[nn.Module], set[Tensor]]:
    """The modules that are called, and the tensors that are read other than by `plain` layers."""
    called: set[nn.Module] = set()
    for module in twin.modules():
        module.register_forward_pre_hook(lambda own, _: called.add(own))
    for layer in plain:
        width = len(layer.weight) if isinstance(layer, nn.Linear) else layer.nf
        layer.forward = partial(_ones, width)
    ids = torch.arange(1, _TOKENS + 1)[None]
    inputs = {"decoder_input_ids": ids} if twin.config.is_encoder_decoder else {}
    with _WithoutWeights() as mode:
        twin(input_ids=ids, **inputs, **{"use_cache": False} if twin.can_generate() else {})
    return called, mode.read


def _ones(width: int, x: Tensor) -> Tensor:
    return torch.ones(*x.shape[:-1], width, dtype=x.dtype)


class _WithoutWeights(TorchDispatchMode):
    """An operation on a meta tensor or a large one gives ones of the right shape.

    The others really run, so that a model can branch on values such as its tokens' positions.
    """

    def __init__(self) -> None:
        super().__init__()
        self.read: set[Tensor] = set()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.read.update(tensor for tensor in tensors if tensor.is_meta)
        convert: Callable[[Tensor], Tensor]
        if any(tensor.numel() > (1 if tensor.is_meta else _SMALL) for tensor in tensors):
            if mutates(func):
                return args[0]
            device, convert = "meta", partial(torch.empty_like, device="meta")
        else:  # a weight of one element may be asked for its value
            device, convert = "cpu", _filled
        args, kwargs = tree_map_only(Tensor, convert, (args, kwargs))
        kwargs |= {"device": torch.device(device)} if kwargs.get("device") else {}
        return tree_map_only(Tensor, _filled, func(*args, **kwargs))


def _filled(tensor: Tensor) -> Tensor:
    """Ones on the CPU in place of a meta tensor. Those of a large one take no memory."""
    if not tensor.is_meta:
        return tensor
    ones = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
    return ones if ones.numel() > _SMALL else ones.clone()


def _only_multiplies(layer: nn.Module) -> bool:
    """Try a subclass's own `forward` with a small weight. A router's also chooses experts."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    # In bfloat16, since a router may also differ by answering in float32.
    draw = partial(torch.randn, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0))
    x, small = 9 * draw(2, 3, 5), {"weight": draw(4, 5)}
    small |= {} if layer.bias is None else {"bias": draw(4)}
    try:
        found = torch.func.functional_call(layer, small, (x,))
        torch.testing.assert_close(found, nn.functional.linear(x, **small), atol=0.3, rtol=0.02)
    except Exception:
        return False
    return True


def _unrouted(twin: nn.Module, called: set[nn.Module]) -> Iterator[nn.Module]:
    """The experts that no token of the pass went to: they are like a neighbour that ran."""
    for container in twin.modules():
        if isinstance(container, nn.ModuleList | nn.ModuleDict):
            kinds = {type(sibling) for sibling in container.children() if sibling in called}
            for child in container.children():
                if child not in called and type(child) in kinds:
                    yield from child.modules()


def _blocks(twin: hf.PreTrainedModel, idle: frozenset[str]) -> str | None:
    """Of the decoder's lists that run, the one with the most weights, embeddings aside."""
    composite = twin.config.is_encoder_decoder or "text_config" in twin.config.sub_configs
    decoder = set((twin.get_decoder() if composite else twin).modules())
    sizes = {
        name: sum(
            parameter.numel()
            for child in module.modules()
            if not isinstance(child, nn.Embedding)
            for parameter in child.parameters(recurse=False)
        )
        for name, module in twin.named_modules()
        if isinstance(module, nn.ModuleList) and module in decoder and name not in idle
    }
    return max(sizes, key=sizes.__getitem__, default=None)
