"""Weights laid over the frozen base, under names that one switch turns on and off.

PEFT's own switch flips `requires_grad`, so it cannot change between a forward pass and its
backward, as policy and critic must. These overlays never write to the base.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ray_rlhf.config.model import LoraSettings
from ray_rlhf.models.anatomy import matrix_of, set_matrix, widths


@dataclass(frozen=True)
class Dropout:
    """Each row draws for its own length, so its mask owes nothing to the rows beside it."""

    overlay: str
    rate: float
    rows: list[tuple[torch.Generator, int]]

    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.numel() // x.shape[-1], x.shape[-1]  # some blocks flatten their rows
        kept = x.new_zeros(
            len(self.rows), math.ceil(tokens / len(self.rows)), width, dtype=torch.bool
        )
        for mask, (generator, length) in zip(kept, self.rows, strict=True):
            drawn = torch.rand(length, width, generator=generator, device=x.device)
            mask[:length] = drawn[: len(mask)] >= self.rate
        return x * kept.flatten(0, 1)[:tokens].view(x.shape) / (1 - self.rate)


@dataclass
class Switch:
    on: tuple[str, ...] = ()
    dropout: Dropout | None = None
    fused: bool = False  # each layer's `fused` stands in for its factors

    def bookmark(self) -> Callable[[], AbstractContextManager[None]]:
        """A way to compute as now again later, with the same overlays and dropout masks."""
        on, dropout = self.on, self.dropout
        generators = [generator for generator, _ in dropout.rows] if dropout else []
        states = [generator.get_state() for generator in generators]

        @contextmanager
        def as_it_was() -> Iterator[None]:
            later, self.on, self.dropout = (self.on, self.dropout), on, dropout
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            try:
                yield
            finally:
                self.on, self.dropout = later

        return as_it_was


class Factors(nn.Module):
    """The low-rank update `scale * up @ down`: PEFT's B and A."""

    def __init__(self, down: Tensor, up: Tensor, scale: float) -> None:
        super().__init__()
        self.down = nn.Parameter(down, requires_grad=False)  # [rank, inputs]
        self.up = nn.Parameter(up, requires_grad=False)  # [outputs, rank]
        self.scale = scale


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Module, switch: Switch) -> None:
        super().__init__()
        self.base = base
        self.switch = switch
        self.factors = nn.ModuleDict()
        self.fused: Callable[[Tensor, Tensor], Tensor] | None = None  # a sampler sets it

    @property
    def weight(self) -> Tensor:
        """Some blocks read their layers' dtype from here."""
        return self.base.get_parameter("weight")

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        if self.switch.fused:
            return y if self.fused is None else self.fused(x, y)
        for name in self.switch.on:
            if name in self.factors:
                factors = self.factors[name]
                assert isinstance(factors, Factors)
                dropout = self.switch.dropout
                inputs = dropout(x) if dropout and dropout.overlay == name else x
                low = inputs.flatten(0, -2) @ factors.down.to(x.dtype).T
                y = torch.addmm(
                    y.flatten(0, -2), low, factors.up.to(x.dtype).T, alpha=factors.scale
                ).view_as(y)
        return y


class _Copies(nn.Module):
    """Stands a trainable copy in for one frozen parameter."""

    def __init__(self, switch: Switch) -> None:
        super().__init__()
        self.switch = switch
        self.copies = nn.ParameterDict()

    def forward(self, frozen: Tensor) -> Tensor:
        for name in self.switch.on:
            if name in self.copies:
                return self.copies[name].to(frozen.dtype)
        return frozen


def fresh_factors(layer: nn.Module, lora: LoraSettings, generator: torch.Generator) -> Factors:
    """Factors whose product is zero, drawn from PEFT's distributions."""
    inputs, outputs = widths(layer)
    down = torch.empty(lora.rank, inputs)
    if lora.init == "gaussian":
        down.normal_(std=1 / lora.rank, generator=generator)
    else:
        down.uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator=generator)
    return Factors(down, torch.zeros(outputs, lora.rank), lora.scale)


def add_factors(model: nn.Module, switch: Switch, name: str, adapter: dict[str, Factors]) -> None:
    for path, factors in adapter.items():
        layer = model.get_submodule(path)
        if not isinstance(layer, LoraLinear):
            layer = LoraLinear(layer, switch)
            model.set_submodule(path, layer)
        layer.factors[name] = factors


def add_copies(
    model: nn.Module, switch: Switch, names: list[str], paths: list[str]
) -> dict[str, dict[str, nn.Parameter]]:
    """For each name, float32 copies of the parameters at `paths`."""
    made: dict[str, dict[str, nn.Parameter]] = {name: {} for name in names}
    for path in paths:
        overlay, frozen = _Copies(switch), model.get_parameter(path)
        for name in names:
            copy = nn.Parameter(frozen.float().clone(memory_format=torch.contiguous_format), False)
            overlay.copies[name] = made[name][path] = copy
        owner, _, attribute = path.rpartition(".")
        parametrize.register_parametrization(model.get_submodule(owner), attribute, overlay)
    return made


def merge_factors(model: nn.Module, adapter: dict[str, Factors]) -> None:
    """Add an adapter into a freshly loaded model's own weights, for good."""
    for path, factors in adapter.items():
        layer = model.get_submodule(path)
        matrix = matrix_of(layer)
        update = (factors.scale * factors.up @ factors.down).to(matrix.device)
        set_matrix(layer, (matrix.float() + update).to(matrix.dtype))
