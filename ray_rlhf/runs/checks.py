"""Checks of a run's config that need no model and no torch, so that mistakes show at once."""

from collections.abc import Collection

from ray_rlhf.cluster.session import cluster_given
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.gpus import check_gpus
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.reporting.tracking import check_installed
from ray_rlhf.runs.finished import is_run, open_run, starting_model


def check_rewards_given(config: Config, evaluates: bool) -> None:
    if config.online and not config.rewards:
        raise InputError(f"rewards: {config.algorithm.name} needs at least one")
    for reward in config.rewards:
        if config.online and reward.eval_only and not evaluates:
            raise InputError(
                f"the reward '{reward.id}' is eval_only, so it needs data.eval or eval_fraction"
            )


def check_own_gpus(config: Config) -> None:
    """Check this machine's GPUs if the run will use them. A cluster's are checked on their node."""
    if config.cluster.inline or (config.learner.gpus and not cluster_given(config.cluster.address)):
        Terminal().say(*check_gpus())


def check_config(config: Config, evaluates: bool) -> tuple[Config, list[str]]:
    """The config as it will be used, and notes on anything in it that may surprise the user."""
    check_rewards_given(config, evaluates)
    check_installed(config.tracking.to)
    notes = []
    if config.rewards and not config.online and (config.classifies or not evaluates):
        why = "writes no text" if config.classifies else "needs held-out data to evaluate with them"
        notes.append(f"The rewards are not used: {config.algorithm.name} {why}")
        config = config.model_copy(update={"rewards": []})
    config = with_inputs_found(config)
    if (adapter := config.model.adapter) and is_run(adapter):
        then, now = open_run(adapter).model, config.model
        if then.name != now.name:
            notes.append(f"model.adapter was trained on {then.name}, and is used on {now.name}")
        if then.quantization not in ("none", now.quantization):
            notes.append(
                f"model.adapter was trained with model.quantization: {then.quantization}, and is "
                f"used with {now.quantization}, where it may do much worse"
            )
    return config, notes


def with_inputs_found(config: Config, skip: Collection[str] = ()) -> Config:
    """Check that every input exists, and replace a run named as the model by its result."""
    check_paths(config, skip)
    return config.model_copy(update={"model": starting_model(config.model)})
