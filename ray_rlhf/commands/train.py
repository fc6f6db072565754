"""One run, from its settings to a finished folder."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.config.base import chosen
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.runs import is_run, open_run, starting_model
from ray_rlhf.config.settings import Config
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.reporting.terminal import Terminal


def check_rewards_given(config: Config, evaluates: bool) -> None:
    if config.online and not config.rewards:
        raise InputError(f"rewards: {config.algorithm.name} needs at least one")
    for reward in config.rewards:
        if config.online and reward.eval_only and not evaluates:
            raise InputError(
                f"the reward '{reward.id}' is eval_only, so it needs data.eval or eval_fraction"
            )


def train_one(
    config: Config, data: InMemory | None = None, eval_data: InMemory | None = None
) -> Path:
    evaluates = bool(eval_data is not None or config.data.eval or config.data.eval_fraction)
    check_rewards_given(config, evaluates)
    notes = []
    if config.rewards and not config.online and (config.classifies or not evaluates):
        why = "writes no text" if config.classifies else "needs held-out data to evaluate with them"
        notes.append(f"The rewards are not used: {config.algorithm.name} {why}")
        config = config.model_copy(update={"rewards": []})
    folder = RunFolder(config.output_dir)
    config = located(config)
    folder.check(config)
    if (adapter := config.model.adapter) and is_run(adapter):
        base = open_run(adapter).config.model.name
        if base != config.model.name:
            notes.append(f"model.adapter was trained on {base}, and is used on {config.model.name}")
    split = split_rows(config, data, eval_data)
    _run(config, split, folder, split.notes + notes)
    return folder.path


def located(config: Config, but: Collection[Path] = ()) -> Config:
    """The settings, once every input that they name has been found."""
    check_paths(config, but)
    return config.model_copy(update={"model": starting_model(config.model)})


@contextmanager
def scratch_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        yield Path(folder, "tokens")


def _run(config: Config, split: Split, folder: RunFolder, notes: list[str]) -> None:
    from ray_rlhf.cluster import hosting
    from ray_rlhf.reporting.chatter import Chatter
    from ray_rlhf.training.plan import make_plan

    terminal = Terminal(str(reward.id) for reward in config.rewards if reward.eval_only)
    chatter = Chatter()
    with chatter.capturing(), scratch_file() as spool:
        plan = make_plan(config, split, spool)
        with hosting(config) as host:
            plan = host.resolve(plan)
            if earlier := folder.start(plan.config, split.held_out_hash):
                terminal.say(f"The earlier run in this folder is now in {earlier}")
            chatter.keep_in(folder.logs / "driver.log")
            terminal.say(*plan.describe(), *notes)
            with plan.data.train.kept_at(folder.spool), closing(host.run(plan, folder)) as results:
                terminal.follow(results, chosen(plan.config.train.steps))
    terminal.say(f"The result is in {folder.path / config.result_name}")
