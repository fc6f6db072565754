"""The choice of every `auto` setting."""

import math
from typing import Any

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.layout import divide
from ray_rlhf.config.settings import Config

_ONLINE_RATE, _HIGHEST_RATE = 3.0, 3e-3


def resolve(
    config: Config, *, rows: int, cuda: bool, native_bfloat16: bool, gpus: int, reach: int = 1
) -> tuple[Config, dict[str, Any]]:
    """The settings with no `auto` left, and what was chosen, by dotted name.

    `reach` is the model's width times the number of blocks that train.
    """
    algorithm, batch = config.algorithm, config.train.batch_size
    choices = {
        "model.dtype": "bfloat16" if native_bfloat16 else "float32",
        "rollout.samples_per_prompt": config.group_size,
        "rollout.chunk_size": 256 if cuda else 64,
        "rollout.cache_gb": 1.0 if config.online else 0.0,
        "train.steps": math.ceil(rows * (config.train.epochs or 1) / config.rows_per_step(rows)),
        "train.learning_rate": _learning_rate(config, reach),
        "eval.temperature": config.rollout.temperature,
        "learner.micro_batch_tokens": 4096 if cuda else 2048,
        "learner.activations": "keep",
        **divide(config, gpus),
    }
    if isinstance(algorithm, OnlineSettings):
        choices["algorithm.epochs"] = algorithm.auto_epochs
        choices["algorithm.minibatch_size"] = math.ceil(batch / algorithm.auto_minibatches)
    resolved = config.model_copy(
        update={name: getattr(config, name).model_copy() for name in _sections(choices)}
    )
    made = {}
    for dotted, choice in choices.items():
        section, key = dotted.split(".")
        if getattr(getattr(resolved, section), key) == "auto":
            setattr(getattr(resolved, section), key, choice)
            if "rollout" in config.roles or section not in ("rollout", "scorer", "eval"):
                made[dotted] = choice
    resolved.train.epochs = None  # now counted in `steps`
    return resolved, made


def _learning_rate(config: Config, reach: int) -> float:
    rate = config.algorithm.auto_lora_rate
    if not config.lora:
        return 1e-5 if config.model.num_layers_unfrozen else rate
    if config.online:  # Adam moves every weight alike, and the moves add up in the logits
        rate = min(_ONLINE_RATE / reach, _HIGHEST_RATE)
    if config.lora.scaling == "rsqrt":  # linear scaling gives the same step at any rank
        rate /= math.sqrt(config.lora.rank)
    return float(f"{rate:.2g}")


def _sections(choices: dict[str, Any]) -> set[str]:
    return {dotted.partition(".")[0] for dotted in choices}
