"""The formats in which a checkpoint may be stored quantised, as its config.json names them."""

from dataclasses import dataclass
from typing import Any

import transformers as hf

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError

_KEY = "quantization_config"
_NAMES = {"nf4": "NF4", "fp4": "FP4", "int8": "int8", "fp8": "FP8", "mxfp4": "MXFP4"}
_BITSANDBYTES = ("nf4", "fp4", "int8")


@dataclass(frozen=True)
class StoredFormat:
    kind: str  # a key of `_NAMES`
    double: bool = False  # 4-bit scales are quantised in turn
    skipped: tuple[str, ...] = ()  # the modules that bitsandbytes left as they were
    block: tuple[int, ...] = ()  # the rows and columns of FP8 that share a scale

    @property
    def name(self) -> str:
        return _NAMES[self.kind]

    def is_kept(self, settings: ModelSettings) -> bool:
        """Whether frozen layers compute with the stored codes. If not, those are unpacked."""
        if settings.quantization == "none":
            return self.kind in _BITSANDBYTES
        wants_double = self.kind == "nf4" and settings.double_quantization
        return settings.quantization == self.kind and (self.double or not wants_double)

    def covers(self, layer: str) -> bool:
        """Whether bitsandbytes quantised the linear layer of this name."""
        return not any(_path(module) in _path(layer) for module in self.skipped)


def stored_format(config: hf.PretrainedConfig, name: str) -> StoredFormat | None:
    """None if the weights of the model `name` are plain. An unknown format is refused."""
    given: dict[str, Any] = next(filter(None, (getattr(c, _KEY, None) for c in _parts(config))), {})
    if not given:
        return None
    method, skipped = given.get("quant_method"), tuple(given.get("llm_int8_skip_modules") or ())
    if given.get("load_in_4bit"):
        double = bool(given.get("bnb_4bit_use_double_quant"))
        return StoredFormat(given.get("bnb_4bit_quant_type", "fp4"), double, skipped)
    if given.get("load_in_8bit"):
        return StoredFormat("int8", skipped=skipped)
    if method in ("fp8", "mxfp4"):
        return StoredFormat(method, block=tuple(given.get("weight_block_size") or ()))
    raise InputError(
        f"{name} is stored quantised by {method or 'an unknown method'}, and only bitsandbytes, "
        "fp8 and mxfp4 can be read. Give the 16-bit checkpoint, and set model.quantization=nf4 "
        "to save memory"
    )


def forget_format(config: hf.PretrainedConfig) -> None:
    """transformers then builds, loads and saves a plain model."""
    for part in _parts(config):
        vars(part).pop(_KEY, None)


def _parts(config: hf.PretrainedConfig) -> tuple[hf.PretrainedConfig, ...]:
    return config, config.get_text_config()


def _path(name: str) -> str:
    """Releases of transformers differ in where a multimodal model's names have `model`."""
    return "".join(f".{part}" for part in name.split(".") if part != "model") + "."
