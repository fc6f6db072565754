"""`train`: one run, from its config to a finished folder."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.importing import gc_paused
from ray_rlhf.reporting.progress import progress_display
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.runs.best import BEST
from ray_rlhf.runs.checks import check_config, check_own_gpus
from ray_rlhf.runs.files import stored_settings
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.inheriting import inherit, inherited_note
from ray_rlhf.runs.output import REPORT
from ray_rlhf.runs.steps import with_steps_pinned
from ray_rlhf.runs.template_date import with_template_date
from ray_rlhf.storage import join_path


def train_one(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    outdated: bool = False,
) -> str:
    """Returns the run's path or URI. `outdated` marks a finished stage whose inputs changed."""
    check_own_gpus(config)
    folder = RunFolder(config.output_dir)

    def attempt(config: Config, inherited: dict[str, Any]) -> bool:
        evaluates = eval_data is not None or config.data.holds_out
        config, notes = check_config(with_steps_pinned(config), evaluates)
        folder.check(config)
        split = split_rows(config, data, eval_data)
        config = with_template_date(config, folder.uri)
        return _run(config, split, folder, lock, split.notes + notes, outdated, inherited)

    with ExitStack() as stack:
        lock = cache(lambda: stack.enter_context(folder.locked(Terminal().say)))
        if config.train.resume and stored_settings(folder.uri):
            lock()
            resumed, inherited = inherit(config, folder.stored_values())
            if inherited and attempt(resumed, inherited):
                return folder.uri
        attempt(config, {})
    return folder.uri


def _run(
    config: Config,
    split: Split,
    folder: RunFolder,
    lock: Callable[[], None],
    notes: list[str],
    outdated: bool,
    inherited: dict[str, Any],
) -> bool:
    """False if nothing was done, as a run that starts afresh must not have `inherited` settings."""
    with gc_paused():
        from ray_rlhf.cluster import open_host
        from ray_rlhf.reporting.library_logs import LibraryLogs
        from ray_rlhf.runs.interrupts import Interrupts
        from ray_rlhf.runs.monitoring import monitoring
        from ray_rlhf.runs.resuming import find_start
        from ray_rlhf.runs.supervising import Supervisor
        from ray_rlhf.training.auto import as_stored
        from ray_rlhf.training.best import criterion_of
        from ray_rlhf.training.plan import make_plan

    terminal, logs, interrupts = Terminal(), LibraryLogs(), Interrupts()
    say = terminal.say
    with logs.capturing(), temporary_file() as tokens_path, ExitStack() as stack:
        plan = make_plan(config, split, tokens_path)
        criterion_of(plan)  # it raises before any worker starts
        lock()
        folder.check(config)
        start = find_start(plan, folder, outdated)
        if inherited and not (start.finished or start.checkpoint):
            return False
        say(*inherited_note(inherited))
        if start.finished:
            say("This run has finished already; train.resume=false trains it again", *start.notes)
            if step := folder.stopped_at:
                who = "train.patience" if config.train.patience else "A callback"
                say(f"{who} stopped it at step {step}; without that, it goes on")
        else:
            stack.enter_context(plan.data.train.moved_to(folder.tokens_path))
            host = stack.enter_context(open_host(start.plan.config, say))
            plan, saved = host.resolve(start.plan, interrupts.next_command), start.checkpoint
            stored = as_stored(plan.config, start.plan.config)
            if earlier := folder.start(stored, split.held_out_hash, bool(saved)):
                say(f"The earlier {'result' if saved else 'run'} is now in {earlier}")
            folder.record_forced(saved, start.forced)
            logs.write_to(folder.logs / "driver.log")
            say(*plan.describe(), *notes, f"The run's folder is {folder.uri}", *start.notes)
            judges = [str(reward.id) for reward in config.rewards if reward.eval_only]
            steps, sets = not_auto(plan.config.train.steps), config.data.eval_sets
            with (
                interrupts.handling(),
                monitoring(plan.config, folder, saved, say) as monitor,
                progress_display(terminal, steps, judges, sets) as display,
            ):
                Supervisor(host, plan, folder, saved, say, interrupts, [display, monitor]).run()
            if (folder.path / REPORT).is_file():
                say(f"The report is {join_path(folder.uri, REPORT)}")
        if best := folder.best.current:
            figure, where = f"{best.metric} {best.value:z.4g}", join_path(folder.uri, BEST)
            say(f"The best step is {best.step}, with {figure}, in {where}")
    say(f"The result is in {join_path(folder.uri, config.result_name)}")
    return True
