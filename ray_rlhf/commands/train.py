"""One run, from its settings to a finished folder."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.cluster.session import cluster_given
from ray_rlhf.config.base import chosen
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.runs import is_run, open_run, starting_model
from ray_rlhf.config.settings import Config
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.gpus import check_gpus
from ray_rlhf.importing import hurried
from ray_rlhf.places import joined
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.reporting.tracking import check_installed
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.output import REPORT


def check_rewards_given(config: Config, evaluates: bool) -> None:
    if config.online and not config.rewards:
        raise InputError(f"rewards: {config.algorithm.name} needs at least one")
    for reward in config.rewards:
        if config.online and reward.eval_only and not evaluates:
            raise InputError(
                f"the reward '{reward.id}' is eval_only, so it needs data.eval or eval_fraction"
            )


def check_own_gpus(config: Config) -> None:
    """A cluster's GPUs are checked on their node, once the run has joined it."""
    if config.cluster.inline or (config.learner.gpus and not cluster_given(config.cluster.address)):
        Terminal().say(*check_gpus())


def train_one(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    outdated: bool = False,
) -> str:
    """Return the run's place."""
    evaluates = bool(eval_data is not None or config.data.eval or config.data.eval_fraction)
    check_own_gpus(config)
    config, notes = checked(config, evaluates)
    folder = RunFolder(config.output_dir)
    folder.check(config)
    split = split_rows(config, data, eval_data)
    _run(config, split, folder, split.notes + notes, outdated)
    return folder.place


def checked(config: Config, evaluates: bool) -> tuple[Config, list[str]]:
    """The settings as they will be used, and lines on what in them may surprise."""
    check_rewards_given(config, evaluates)
    check_installed(config.tracking.to)
    notes = []
    if config.rewards and not config.online and (config.classifies or not evaluates):
        why = "writes no text" if config.classifies else "needs held-out data to evaluate with them"
        notes.append(f"The rewards are not used: {config.algorithm.name} {why}")
        config = config.model_copy(update={"rewards": []})
    config = located(config)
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


def located(config: Config, but: Collection[str] = ()) -> Config:
    """The settings, once every input that they name has been found."""
    check_paths(config, but)
    return config.model_copy(update={"model": starting_model(config.model)})


@contextmanager
def scratch_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        yield Path(folder, "tokens")


def _run(config: Config, split: Split, folder: RunFolder, notes: list[str], outdated: bool) -> None:
    with hurried():
        from ray_rlhf.cluster import hosting
        from ray_rlhf.commands.resuming import beginning
        from ray_rlhf.commands.stopping import Stop
        from ray_rlhf.commands.supervising import supervised
        from ray_rlhf.commands.watching import watched
        from ray_rlhf.reporting.chatter import Chatter
        from ray_rlhf.training.plan import make_plan

    terminal = Terminal(str(reward.id) for reward in config.rewards if reward.eval_only)
    chatter, say, stop = Chatter(), terminal.say, Stop()
    with chatter.capturing(), scratch_file() as spool, ExitStack() as stack:
        plan = make_plan(config, split, spool)
        stack.enter_context(folder.held(say))
        folder.check(config)
        start = beginning(plan, folder, outdated)
        if start.finished:
            say("This run has finished already; train.resume=false trains it again")
        else:
            stack.enter_context(plan.data.train.kept_at(folder.spool))
            host = stack.enter_context(hosting(config, say))
            plan = host.resolve(start.plan, stop.order)
            if earlier := folder.start(plan.config, split.held_out_hash, bool(start.checkpoint)):
                say(f"The earlier {'result' if start.checkpoint else 'run'} is now in {earlier}")
            chatter.keep_in(folder.logs / "driver.log")
            say(*plan.describe(), *notes, f"The run's folder is {folder.place}", *start.notes)
            results = supervised(host, plan, folder, start.checkpoint, say, stop)
            results = watched(results, plan.config, folder, start.checkpoint, say)
            with stop.listening(), closing(results):
                terminal.follow(results, chosen(plan.config.train.steps))
            if (folder.path / REPORT).is_file():
                say(f"The report is {joined(folder.place, REPORT)}")
    say(f"The result is in {joined(folder.place, config.result_name)}")
