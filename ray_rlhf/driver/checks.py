"""Checks of a run's config that need no model and no torch, so that mistakes show at once."""

from collections.abc import Collection
from typing import Any

from ray_rlhf.cluster.session import cluster_given
from ray_rlhf.config.algorithms import DPOSettings, OnlineSettings
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import check_vllm_settings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.gpus import check_gpus
from ray_rlhf.driver.callbacks import check_callbacks
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.reporting.tracking import check_installed
from ray_rlhf.store.bases import check_adapters
from ray_rlhf.store.finished import is_run, open_run, starting_model
from ray_rlhf.store.revision import Commits, with_revisions

# Each of these settings of an algorithm has an effect only with some values of another.
_USED_WITH: dict[str, tuple[Any, ...]] = {
    "clip": ("loss", "clip", "gspo"),
    "clip_high": ("loss", "clip", "gspo"),
    "cispo_cap": ("loss", "cispo"),
    "sapo_tau_positive": ("loss", "sapo"),
    "sapo_tau_negative": ("loss", "sapo"),
    "simpo_gamma": ("loss", "simpo"),
    "importance_floor": ("importance", "mask"),
    "dynamic_rounds": ("dynamic_sampling", True),
}


def check_rewards_given(config: Config, evaluates: bool) -> None:
    if config.online and not (config.rewards or config.has_environment or config.distills):
        raise InputError(f"rewards: {config.algorithm.name} needs at least one")
    if config.distills and not config.has_training_reward:
        for name in ("overlong_tokens", "missing_eos_penalty"):
            if getattr(config.algorithm, name):
                raise InputError(f"algorithm.{name} lowers the reward, but there are no rewards")
    for reward in config.rewards:
        if config.online and reward.eval_only and not evaluates:
            raise InputError(
                f"the reward '{reward.id}' is eval_only, so it needs data.eval or eval_fraction"
            )


def check_own_gpus(config: Config) -> None:
    """Check this machine's GPUs if the run will use them. A cluster's are checked on their node."""
    if config.cluster.inline or (config.learner.gpus and not cluster_given(config.cluster.address)):
        Terminal().say(*check_gpus())


def check_config(
    config: Config, evaluates: bool, commits: Commits | None = None, open_ended: bool = False
) -> tuple[Config, list[str]]:
    """The config as it will be used, and notes on anything in it that may surprise the user.

    An `open_ended` run is a user's own loop, which needs no rewards and may use any.
    """
    if config.rewards or not open_ended:
        check_rewards_given(config, evaluates)
    check_installed(config.tracking.to)
    for section in ("rewards", "env", "tracking"):
        expanded(getattr(config, section), section)  # raises for a variable that is unset
    notes = _algorithm_notes(config)
    if (
        config.rewards
        and not config.online
        and (config.classifies or not (evaluates or open_ended))
    ):
        why = "writes no text" if config.classifies else "needs held-out data to evaluate with them"
        notes.append(f"The rewards are not used: {config.algorithm.name} {why}")
        config = config.model_copy(update={"rewards": []})
    check_vllm_settings(config)
    if config.rollout.engine == "native" and config.rollout.vllm.model_dump(exclude_defaults=True):
        notes.append("rollout.vllm is not used with rollout.engine: native")
    config, unused = with_inputs_pinned(config, commits)
    notes += unused
    check_callbacks(config)
    if (adapter := config.model.adapter) and is_run(adapter):
        then, now = open_run(adapter).model, config.model
        if then.quantization not in ("none", now.quantization):
            notes.append(
                f"model.adapter was trained with model.quantization: {then.quantization}, and is "
                f"used with {now.quantization}, where it may do much worse"
            )
    return config, notes


def _algorithm_notes(config: Config) -> list[str]:
    """Notes on the algorithm's settings that will not do what the user probably expects."""
    settings, notes = config.algorithm, []
    if not isinstance(settings, OnlineSettings | DPOSettings) or settings.name == "custom":
        return []
    given = settings.model_dump(exclude_defaults=True)
    for name, (other, *values) in _USED_WITH.items():
        if name in given and (value := getattr(settings, other)) not in values:
            notes.append(f"algorithm.{name} is not used with {other}: {str(value).lower()}")
    if isinstance(settings, OnlineSettings) and settings.loss != "clip":
        epochs = settings.auto_epochs if settings.epochs == "auto" else settings.epochs
        size = settings.minibatch_size
        split = settings.auto_minibatches > 1 if size == "auto" else size < config.train.batch_size
        if epochs == 1 and not split:
            notes.append(
                f"With one update in a step the ratio is 1, so loss: {settings.loss} has the same "
                "gradient as clip; set algorithm.epochs or algorithm.minibatch_size"
            )
        if settings.loss == "gspo" and "clip" not in given:
            notes.append("GSPO's ratios lie near 1; its paper has clip: 3e-4 and clip_high: 4e-4")
    return notes


def with_inputs_pinned(config: Config, commits: Commits | None = None) -> tuple[Config, list[str]]:
    """The config with its inputs found and at their commits, and notes on unused revisions."""
    commits = {} if commits is None else commits
    check_paths(config)
    given, notes = with_revisions(config, commits)
    config, _ = with_revisions(with_inputs_found(given), commits)  # a run stands for its base too
    check_adapters(config, given.model)
    return config, notes


def with_inputs_found(config: Config, skip: Collection[str] = ()) -> Config:
    """Check that every input exists, and replace a run named as the model by its result."""
    check_paths(config, skip)
    return config.model_copy(update={"model": starting_model(config.model)})
