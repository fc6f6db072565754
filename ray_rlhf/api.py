"""`train`, from settings to a finished run's folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ray_rlhf.config.base import chosen
from ray_rlhf.config.loading import ConfigSource, load_config
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.rewards import BaseReward, FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.data.rows import InMemory, Row, given_rows, read_rows
from ray_rlhf.errors import InputError
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.reporting.terminal import Terminal

GivenReward = Callable[..., Any] | BaseReward | Mapping[str, Any]


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    rewards: GivenReward | Sequence[GivenReward] | None = None,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
) -> Path:
    """Train, and return the run's folder.

    `config` and `overrides` are as for `load_config`. `rewards` (callables or reward settings),
    `data` and `eval_data` (prompts or rows) take the place of those in the settings.
    """
    settings = _in_place_of(load_config(config, overrides), rewards, data, eval_data)
    _check_complete(settings, data, eval_data)
    check_paths(settings)
    folder = RunFolder(settings.output_dir)
    folder.check(settings)
    rows = _rows(settings, data, eval_data)

    # Up to here a mistake is answered at once; these load torch.
    from ray_rlhf.cluster import hosting
    from ray_rlhf.reporting.chatter import Chatter
    from ray_rlhf.training.plan import make_plan

    terminal, chatter = Terminal(), Chatter()
    with chatter.capturing():
        plan = make_plan(settings, *rows)
        with hosting(settings) as host:
            plan = host.resolve(plan)
            if earlier := folder.start(plan.config):
                terminal.say(f"The earlier run in this folder is now in {earlier}")
            chatter.keep_in(folder.logs / "driver.log")
            terminal.say(*plan.describe())
            with closing(host.run(plan, folder)) as results:
                terminal.follow(results, chosen(plan.config.train.steps))
    terminal.say(f"The result is in {folder.path / ('adapter' if settings.lora else 'model')}")
    return folder.path


def _in_place_of(
    config: Config,
    rewards: GivenReward | Sequence[GivenReward] | None,
    data: InMemory | None,
    eval_data: InMemory | None,
) -> Config:
    """The settings, less what the caller's own rewards and rows replace."""
    raw, sources = dict(config), dict(config.data)
    if rewards is not None:
        listed = rewards if isinstance(rewards, Sequence) else [rewards]
        raw["rewards"] = [FunctionReward.of(one) if callable(one) else one for one in listed]
    if data is not None:
        sources["train"] = None
    if eval_data is not None:
        sources["eval"] = sources["eval_fraction"] = None
    return load_config(raw | {"data": sources})


def _check_complete(config: Config, data: InMemory | None, eval_data: InMemory | None) -> None:
    if data is None and not config.data.train:
        raise InputError("data.train: is required")
    if not config.rewards:
        raise InputError(f"rewards: {config.algorithm.name} needs at least one")
    evaluates = eval_data is not None or config.data.eval or config.data.eval_fraction
    for reward in config.rewards:
        if reward.eval_only and not evaluates:
            raise InputError(
                f"the reward '{reward.id}' is eval_only, so it needs data.eval or eval_fraction"
            )


def _rows(
    config: Config, data: InMemory | None, eval_data: InMemory | None
) -> tuple[list[Row], list[Row]]:
    source, eval_source = config.data.train, config.data.eval
    if data is not None:
        train = given_rows(data, "data")
    else:
        assert source
        train = read_rows(source, ("train",))
    if eval_source:
        return train, read_rows(eval_source, ("validation", "test"))
    return train, [] if eval_data is None else given_rows(eval_data, "eval_data")
