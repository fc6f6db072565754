"""`train`: one run, from its config to a finished folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import split_rows
from ray_rlhf.importing import gc_paused, import_libraries
from ray_rlhf.reporting.progress import progress_display
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.runs.best import BEST
from ray_rlhf.runs.checks import check_config, check_own_gpus
from ray_rlhf.runs.files import stored_settings
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.inheriting import inherit, inherited_note, with_template_date
from ray_rlhf.runs.output import REPORT
from ray_rlhf.runs.record import Record
from ray_rlhf.runs.revision import Commits, stored_commits
from ray_rlhf.runs.steps import with_steps_pinned
from ray_rlhf.runs.user_code import code_frozen
from ray_rlhf.storage import join_path

if TYPE_CHECKING:
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.runs.resuming import StartPoint
    from ray_rlhf.training.plan import Plan


class OpenRun(NamedTuple):
    """A checked plan, its locked folder, and where it starts from."""

    plan: Plan
    inputs: Record
    folder: RunFolder
    start: StartPoint
    notes: list[str]
    logs: LibraryLogs


def train_one(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    commits: Commits | None = None,
    scope: str = "",
) -> str:
    """Returns the run's path or URI. A stage has its pipeline's `commits`, and its own `scope`."""
    check_own_gpus(config)
    say = Terminal().say
    with opened(config, data, eval_data, commits, scope) as run:
        folder = run.folder
        if run.start.finished:
            say("This run has finished already; train.resume=false trains it again")
            say(*run.start.notes)
            if step := folder.stopped_at:
                who = "train.patience" if config.train.patience else "A callback"
                say(f"{who} stopped it at step {step}; with train.resume=force, it goes on")
        else:
            _train(run)
        if best := folder.best.current:
            figure, where = f"{best.metric} {best.value:z.4g}", join_path(folder.uri, BEST)
            say(f"The best step is {best.step}, with {figure}, in {where}")
    say(f"The result is in {join_path(folder.uri, config.result_name)}")
    return folder.uri


@contextmanager
def opened(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    commits: Commits | None = None,
    scope: str = "",
) -> Iterator[OpenRun]:
    """Raises unless the run can start or go on, or has finished as it is. It loads no weights."""
    folder = RunFolder(config.output_dir)
    with ExitStack() as stack:
        stack.enter_context(code_frozen())
        lock = cache(lambda: stack.enter_context(folder.locked(Terminal().say)))
        stored = stored_settings(folder.uri) if config.train.resume else {}
        inherited: Record = {}
        if stored:
            lock()
            config, inherited = inherit(config, folder.settings_to_keep())
        commits = {} if commits is None else commits
        own = commits | stored_commits(stored)
        evaluates = eval_data is not None or config.data.holds_out
        config, notes = check_config(with_steps_pinned(config), evaluates, own)
        commits |= {name: commit for name, commit in own.items() if name not in commits}
        folder.check(config)
        split = split_rows(config, data, eval_data)

        import_libraries()
        with gc_paused():
            from ray_rlhf.reporting.library_logs import LibraryLogs
            from ray_rlhf.runs.resuming import find_start, inputs_of
            from ray_rlhf.training.plan import make_plan

        stack.enter_context((logs := LibraryLogs()).capturing())
        tokens_path = stack.enter_context(temporary_file())
        plan = make_plan(with_template_date(config, stored), split, tokens_path)
        inputs = inputs_of(plan, split)
        lock()
        folder.check(config)
        start = find_start(plan, inputs, folder, scope)
        notes = [*inherited_note(inherited), *split.notes, *notes]
        yield OpenRun(plan, inputs, folder, start, notes, logs)


def _train(run: OpenRun) -> None:
    with gc_paused():
        from ray_rlhf.cluster import open_host
        from ray_rlhf.runs.interrupts import Interrupts
        from ray_rlhf.runs.monitoring import monitoring
        from ray_rlhf.runs.resuming import prepare
        from ray_rlhf.runs.supervising import Supervisor

    terminal, interrupts = Terminal(), Interrupts()
    say, config, folder, saved = terminal.say, run.plan.config, run.folder, run.start.checkpoint
    with run.plan.data.train.moved_to(folder.tokens_path), open_host(config, say) as host:
        plan = host.resolve(run.plan, interrupts.next_command)
        record = prepare(folder, run.start, run.plan, plan, run.inputs, say)
        run.logs.write_to(folder.logs / "driver.log")
        say(*plan.describe(), *run.notes, f"The run's folder is {folder.uri}", *run.start.notes)
        judges = [str(reward.id) for reward in config.rewards if reward.eval_only]
        steps, sets = not_auto(plan.config.train.steps), config.data.eval_sets
        with (
            interrupts.handling(),
            monitoring(plan.config, folder, saved, say) as monitor,
            progress_display(terminal, steps, judges, sets) as display,
        ):
            listeners = display, monitor
            Supervisor(host, plan, record, folder, saved, say, interrupts, listeners).run()
        if (folder.path / REPORT).is_file():
            say(f"The report is {join_path(folder.uri, REPORT)}")
