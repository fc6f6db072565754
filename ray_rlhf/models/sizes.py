"""How much memory a model's parts take, from its skeleton."""

from collections.abc import Iterable
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import transformers as hf
from torch import nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.models.experts import expert_matrices, expert_weights
from ray_rlhf.models.loading.classes import layer_configs
from ray_rlhf.models.modules import (
    count_parameters,
    decoder_blocks,
    is_linear,
    quantizable,
    unused_modules,
    widths,
)
from ray_rlhf.models.quantization.formats import stored_format

_STATE_WIDTH = 128  # of a recurrent layer's state for each of its channels, if the config lacks it


class _Totals(NamedTuple):
    weights: float
    block_weights: float
    dequantized: int


class ModelSizes:
    """Amounts are in bytes, for values of `size` bytes, and widths are in values a token."""

    def __init__(self, model: hf.PreTrainedModel, frozen: bool = True) -> None:
        """Unless its blocks stay `frozen`, a checkpoint that is stored quantised is unpacked."""
        self.model, self.text, self.frozen = model, model.config.get_text_config(), frozen
        self.stored = stored_format(model.config, model.name_or_path)
        self.tower_parameters = sum(map(count_parameters, unused_modules(model).values()))
        self.parameters = count_parameters(model) - self.tower_parameters
        self.linears = {name: layer.weight.numel() for name, layer in quantizable(model).items()}
        self.experts = {name: model.get_parameter(name).numel() for name in expert_weights(model)}
        self._known: dict[tuple[object, ...], _Totals] = {}

    def weights(self, settings: ModelSettings, size: int) -> float:
        return self._totals(settings, size).weights

    def block_weights(self, settings: ModelSettings, size: int) -> float:
        """Those of all the decoder's blocks."""
        return self._totals(settings, size).block_weights

    def dequantized(self, settings: ModelSettings, size: int) -> int:
        """The largest matrix that is unpacked to compute with."""
        return self._totals(settings, size).dequantized

    def keeps_codes(self, settings: ModelSettings) -> bool:
        """Whether linear layers compute with the codes that the checkpoint stores."""
        return self.frozen and self.stored is not None and self.stored.is_kept(settings)

    @cached_property
    def depth(self) -> int:
        return len(decoder_blocks(self.model))

    @cached_property
    def block_width(self) -> float:
        """The inputs and outputs of a block's matrices. A token passes through a few experts."""
        active = getattr(self.text, "num_experts_per_tok", None) or 1

        def width(block: nn.Module) -> int:
            experts = (expert_matrices(block, name).shape[1:] for name in expert_weights(block))
            linears = map(widths, filter(is_linear, block.modules()))
            return sum(map(sum, linears)) + active * sum(map(sum, experts))

        return fmean(map(width, decoder_blocks(self.model)))

    @cached_property
    def kv_width(self) -> int:
        """The keys and values of all the attention layers."""
        each = fmean(map(_kv_width, layer_configs(self.model.config)))
        return round(_blocks_with(self.model, "attention") * each)

    @cached_property
    def row_state(self) -> int:
        """A guess at what recurrent layers hold for a row in float32, if it cannot be counted."""
        names = "state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim"
        state = next(filter(None, (getattr(self.text, n, None) for n in names)), _STATE_WIDTH)
        return recurrent_blocks(self.model) * 2 * self.text.hidden_size * state * 4

    @cached_property
    def _blocks(self) -> tuple[str, int]:
        """The start of their modules' names, and their number of parameters."""
        blocks = decoder_blocks(self.model)
        name = next(name for name, module in self.model.named_modules() if module is blocks)
        return f"{name}.", count_parameters(blocks)

    def _totals(self, settings: ModelSettings, size: int) -> _Totals:
        """They are remembered, since a search for settings asks thousands of times."""
        key = settings.quantization, settings.double_quantization, settings.quantize_experts, size
        if key not in self._known:
            quantized, (prefix, parameters) = self._quantized(settings), self._blocks
            in_blocks = [own for name, own in quantized.items() if name.startswith(prefix)]
            self._known[key] = _Totals(
                _stored(self.parameters, quantized.values(), size),
                _stored(parameters, in_blocks, size),
                size * max((count for count, _ in quantized.values()), default=0),
            )
        return self._known[key]

    def _quantized(self, settings: ModelSettings) -> dict[str, tuple[int, float]]:
        """The weights of each matrix that is held quantised, and the bytes of a weight."""
        found = {}
        if settings.quantization != "none":
            each = _weight_bytes(settings.quantization, settings.double_quantization)
            matrices = self.linears | self.experts if settings.quantize_experts else self.linears
            found = {name: (count, each) for name, count in matrices.items()}
        if self.stored and self.keeps_codes(settings):
            each, covers = _weight_bytes(self.stored.kind, self.stored.double), self.stored.covers
            found |= {name: (count, each) for name, count in self.linears.items() if covers(name)}
        return found


def recurrent_blocks(model: hf.PreTrainedModel) -> int:
    """A recurrent layer has a convolution in front."""
    return _blocks_with(model, "conv1d")


def _blocks_with(model: hf.PreTrainedModel, kind: str) -> int:
    def has(block: nn.Module) -> bool:
        own = (module for module in block.modules() if not isinstance(module, hf.Conv1D))
        return any(kind in type(module).__name__.lower() for module in own)

    return sum(map(has, decoder_blocks(model)))


def _kv_width(layer: hf.PretrainedConfig) -> int:
    if not isinstance(heads := getattr(layer, "num_attention_heads", None), int) or not heads:
        return 0
    key = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    key = key or layer.hidden_size // heads
    value = getattr(layer, "v_head_dim", None) or key
    return (getattr(layer, "num_key_value_heads", None) or heads) * (key + value)


def _weight_bytes(kind: str, double: bool) -> float:
    scales = (8 + 32 / 256 if double else 32) / 64
    return 1 if kind == "int8" else (4 + scales) / 8


def _stored(parameters: int, quantized: Iterable[tuple[int, float]], size: int) -> float:
    return parameters * size - sum(count * (size - each) for count, each in quantized)
