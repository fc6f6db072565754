"""What each `auto` setting becomes."""

import math
from typing import Any

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import only_auto, with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.planning.allocation import allocate

_ONLINE_RATE, _HIGHEST_RATE = 3.0, 3e-3
_CACHE_SHARE, _MOST_CACHE_GB = 1 / 8, 8.0  # of the host's memory, for all ranks; and for each
# These suit one machine and one length of run, so `eval` and `generate` must not inherit them.
_STORED_AS_AUTO = ("rollout.kv_cache_tokens", "rollout.compile", "learner.compile")


def resolve(
    config: Config,
    *,
    rows: int,
    cuda: bool,
    native_bfloat16: bool,
    gpus: int,
    trained_width: int = 1,
    host_gb: float = 0.0,
    in_sweep: bool = False,
) -> tuple[Config, dict[str, Any]]:
    """The config with no `auto` left, and the choices to show the user, by dotted name.

    `trained_width` is the model's hidden size times the number of blocks that train.
    """
    algorithm, batch = config.algorithm, config.train.batch_size
    epochs = config.train.epochs or 1
    choices = {
        "model.dtype": Hardware(cuda, native_bfloat16, threads=1).fastest_dtype,
        "rollout.samples_per_prompt": config.group_size,
        "rollout.chunk_size": 256 if cuda else 64,
        "rollout.cache_gb": 1.0 if config.online else 0.0,
        "train.steps": max(math.ceil(rows * epochs / config.rows_per_step(rows)), 1),
        "train.learning_rate": _learning_rate(config, trained_width),
        "eval.temperature": config.rollout.temperature,
        "learner.micro_batch_tokens": 4096 if cuda else 2048,
        "learner.activations": "keep",
        **allocate(config, gpus),
    }
    if isinstance(algorithm, OnlineSettings):
        choices["algorithm.epochs"] = algorithm.auto_epochs
        choices["algorithm.minibatch_size"] = math.ceil(batch / algorithm.auto_minibatches)
    steps = choices["train.steps"] if config.train.steps == "auto" else config.train.steps
    repeats = in_sweep or steps > config.steps_per_epoch(rows)
    if repeats and rows and not (config.online or config.classifies):
        share = _CACHE_SHARE * host_gb / max(gpus, 1)
        choices["learner.cache_gb"] = round(min(share, _MOST_CACHE_GB), 1)
    choices = only_auto(config, choices)
    unused = () if "rollout" in config.roles else ("rollout.", "scorer.", "eval.")
    shown = {dotted: value for dotted, value in choices.items() if not dotted.startswith(unused)}
    return with_values(config, choices | {"train.epochs": None}), shown  # `steps` replaces it


def as_stored(resolved: Config, given: Config) -> Config:
    """The settings for a run's config.yaml, where `given` is the config before it was resolved."""
    return with_values(resolved, only_auto(given, dict.fromkeys(_STORED_AS_AUTO, "auto")))


def _learning_rate(config: Config, trained_width: int) -> float:
    rate = config.algorithm.auto_lora_rate
    if not config.lora:
        return 1e-5 if config.model.num_layers_unfrozen else rate
    if config.online:  # Adam moves all weights equally, so a wider model needs less
        rate = min(_ONLINE_RATE / trained_width, _HIGHEST_RATE)
    if config.lora.scaling == "rsqrt":  # linear scaling gives the same step at any rank
        rate /= math.sqrt(config.lora.rank)
    return float(f"{rate:.2g}")
