"""Layers that hold several named adapters over one frozen base, and the switch that selects them.

PEFT's own switch flips `requires_grad`, so it cannot change between a forward pass and its
backward, as policy and critic must. These adapters never write to the base.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ray_rlhf.config.model import LoraSettings
from ray_rlhf.kernels.grouped_mm import grouped_mm
from ray_rlhf.models.experts import as_layer, expert_matrices
from ray_rlhf.models.matmul import thin_matmul
from ray_rlhf.models.modules import widths


@dataclass(frozen=True)
class Dropout:
    """LoRA dropout. Each row has its own generator, so its mask does not depend on the batch."""

    adapter: str
    rate: float
    rows: list[tuple[torch.Generator, int]]

    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.numel() // x.shape[-1], x.shape[-1]  # some blocks flatten their rows
        keep = x.new_zeros(
            len(self.rows), math.ceil(tokens / len(self.rows)), width, dtype=torch.bool
        )
        for mask, (generator, length) in zip(keep, self.rows, strict=True):
            drawn = torch.rand(length, width, generator=generator, device=x.device)
            mask[:length] = drawn[: len(mask)] >= self.rate
        return x * keep.flatten(0, 1)[:tokens].view(x.shape) / (1 - self.rate)


@dataclass
class AdapterSwitch:
    """Shared by all the layers of a model. It says which adapters a forward pass uses."""

    active: tuple[str, ...] = ()
    dropout: Dropout | None = None
    # While a sampler's stacked adapters stand in for `active`: each token's index among them.
    slots: Tensor | None = None

    def snapshot(self) -> Callable[[], AbstractContextManager[None]]:
        """Returns a context that restores the present adapters and dropout masks."""
        active, dropout = self.active, self.dropout
        generators = [generator for generator, _ in dropout.rows] if dropout else []
        states = [generator.get_state() for generator in generators]

        @contextmanager
        def restored() -> Iterator[None]:
            later, self.active, self.dropout = (self.active, self.dropout), active, dropout
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            try:
                yield
            finally:
                self.active, self.dropout = later

        return restored


class LoraWeights(nn.Module):
    """One layer's low-rank update, `scale * lora_B @ lora_A`. Experts have one each, stacked."""

    def __init__(self, lora_A: Tensor, lora_B: Tensor, scale: float) -> None:
        super().__init__()
        self.lora_A = nn.Parameter(lora_A, requires_grad=False)  # [rank, inputs]
        self.lora_B = nn.Parameter(lora_B, requires_grad=False)  # [outputs, rank]
        self.scale = scale

    @property
    def rank(self) -> int:
        return self.lora_B.shape[-1]

    @property
    def for_experts(self) -> bool:
        return self.lora_B.dim() == 3

    def by_checkpoint_name(self, path: str) -> dict[str, nn.Parameter]:
        """These names are part of the checkpoint format."""
        return {f"{path}.down": self.lora_A, f"{path}.up": self.lora_B}


class LoraLinear(nn.Module):
    """A frozen linear layer, plus the updates of whichever of its adapters are active."""

    def __init__(self, base: nn.Module, switch: AdapterSwitch) -> None:
        super().__init__()
        self.base = base
        self.switch = switch
        self.adapters = nn.ModuleDict()
        self.stacked: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # a sampler sets it

    def __getattr__(self, name: str) -> Any:
        """Some blocks look up their layers' dtype or sizes."""
        if name in ("weight", "bias", "in_features", "out_features"):
            return getattr(self.base, name)
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        if self.switch.slots is not None:
            return y if self.stacked is None else self.stacked(x, y, self.switch.slots)
        for name in self.switch.active:
            if name in self.adapters:
                lora, dropout = self.adapters[name], self.switch.dropout
                assert isinstance(lora, LoraWeights)
                inputs = dropout(x) if dropout and dropout.adapter == name else x
                low = inputs.flatten(0, -2) @ lora.lora_A.to(x.dtype).T
                y = add_product(y, low, lora.lora_B.to(x.dtype).T, lora.scale)
        return y


def add_product(y: Tensor, low: Tensor, up: Tensor, scale: float = 1.0) -> Tensor:
    """`y + scale * low @ up`, where `low` has a row for each token. It may overwrite `y`."""
    if torch.compiler.is_compiling():  # the sum joins the next kernel, where addmm would copy y
        return y + thin_matmul(low, up if scale == 1 else scale * up).view_as(y)
    if torch.is_grad_enabled():
        return torch.addmm(y.flatten(0, -2), low, up, alpha=scale).view_as(y)
    return y.flatten(0, -2).addmm_(low, up, alpha=scale).view_as(y)


class LoraExperts(nn.Module):
    """The same for a mixture's experts. Each token passes through its expert's own A and B."""

    def __init__(self, base: nn.Module, switch: AdapterSwitch) -> None:
        super().__init__()
        self.base, self.switch, self.adapters = base, switch, nn.ModuleDict()

    @property
    def weight(self) -> Tensor:
        return self.base.get_parameter("weight")

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        y = self.base(x, ends)
        for lora in (self.adapters[name] for name in self.switch.active if name in self.adapters):
            assert isinstance(lora, LoraWeights)
            extra = -lora.rank % 8  # the kernel needs rows of a multiple of 16 bytes
            lora_A = nn.functional.pad(lora.lora_A.to(x.dtype), (0, 0, 0, extra))
            lora_B = nn.functional.pad(lora.lora_B.to(x.dtype), (0, extra))
            y = y.add(grouped_mm(grouped_mm(x, lora_A.mT, ends), lora_B.mT, ends), alpha=lora.scale)
        return y


class _TrainableCopies(nn.Module):
    """For `lora: null`: replaces a frozen parameter with the active role's trainable copy."""

    def __init__(self, switch: AdapterSwitch) -> None:
        super().__init__()
        self.switch = switch
        self.copies = nn.ParameterDict()

    def forward(self, frozen: Tensor) -> Tensor:
        for name in self.switch.active:
            if name in self.copies:
                return self.copies[name].to(frozen.dtype)
        return frozen


def init_lora(
    model: nn.Module, path: str, lora: LoraSettings, generator: torch.Generator, experts: bool
) -> LoraWeights:
    """PEFT's initialisation: a random A, and a B of zeros."""
    if experts:
        rank, (*stacked, outputs, inputs) = lora.expert_rank, expert_matrices(model, path).shape
    else:
        rank, stacked, (inputs, outputs) = lora.rank, [], widths(model.get_submodule(path))
    assert rank
    lora_A = torch.empty(*stacked, rank, inputs)
    if lora.init == "gaussian":
        lora_A.normal_(std=1 / rank, generator=generator)
    else:
        lora_A.uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator=generator)
    return LoraWeights(lora_A, torch.zeros(*stacked, outputs, rank), lora.scale)


def add_lora(
    model: nn.Module, switch: AdapterSwitch, name: str, adapter: dict[str, LoraWeights]
) -> None:
    for path, lora_weights in adapter.items():
        experts = lora_weights.for_experts
        layer = as_layer(model, path) if experts else model.get_submodule(path)
        if not isinstance(layer, LoraLinear | LoraExperts):
            layer = (LoraExperts if experts else LoraLinear)(layer, switch)
            model.set_submodule(path, layer)
        layer.adapters[name] = lora_weights


def add_trainable_copies(
    model: nn.Module, switch: AdapterSwitch, names: list[str], paths: list[str]
) -> dict[str, dict[str, nn.Parameter]]:
    """For each name, float32 copies of the parameters at `paths`."""
    made: dict[str, dict[str, nn.Parameter]] = {name: {} for name in names}
    for path in paths:
        stand_in, frozen = _TrainableCopies(switch), model.get_parameter(path)
        for name in names:
            copy = nn.Parameter(frozen.float().clone(memory_format=torch.contiguous_format), False)
            stand_in.copies[name] = made[name][path] = copy
        owner, _, attribute = path.rpartition(".")
        parametrize.register_parametrization(model.get_submodule(owner), attribute, stand_in)
    return made
