"""The choice of every `auto` setting."""

import math
from typing import Any

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.settings import Config


def resolve(
    config: Config, *, rows: int, cuda: bool, native_bfloat16: bool, gpus: float
) -> tuple[Config, dict[str, Any]]:
    """The settings with no `auto` left, and what was chosen, by dotted name."""
    algorithm, batch = config.algorithm, config.train.batch_size
    whole_blocks = not config.lora and config.model.num_layers_unfrozen != 0
    choices = {
        "model.dtype": "bfloat16" if native_bfloat16 else "float32",
        "rollout.samples_per_prompt": config.group_size,
        "rollout.chunk_size": 256 if cuda else 64,
        "rollout.cache_gb": 1.0 if config.online else 0.0,
        "train.steps": math.ceil(rows * (config.train.epochs or 1) / config.rows_per_step(rows)),
        "train.learning_rate": 1e-5 if whole_blocks else algorithm.auto_lora_rate,
        "eval.temperature": config.rollout.temperature,
        "learner.micro_batch_tokens": 4096 if cuda else 512,
        **{f"{role}.gpus": share for role, share in _gpu_shares(config, gpus).items()},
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


def _sections(choices: dict[str, Any]) -> set[str]:
    return {dotted.partition(".")[0] for dotted in choices}


def _gpu_shares(config: Config, gpus: float) -> dict[str, float]:
    """Equal shares of the cards for the workers that hold a model, a whole one at most."""
    holds_model = {
        "rollout": "rollout" in config.roles,
        "scorer": any(reward.type == "model" for reward in config.rewards),
        "learner": True,
    }
    workers = sum(getattr(config, role).workers for role, holds in holds_model.items() if holds)
    share = math.floor(100 / math.ceil(workers / gpus)) / 100 if gpus else 0.0
    return {role: share if holds else 0.0 for role, holds in holds_model.items()}
