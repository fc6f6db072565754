"""Opening a run: all the checks that come before any weights load, and where it starts from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ray_rlhf.cluster.session import why_inline
from ray_rlhf.config.base import with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.core.importing import gc_paused, import_libraries
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import split_rows
from ray_rlhf.driver.checks import check_config
from ray_rlhf.driver.stored_steps import with_steps_pinned
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.files import stored_settings
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.inheriting import inherit, inherited_note, with_template_date
from ray_rlhf.store.record import Record
from ray_rlhf.store.revision import Commits, stored_commits
from ray_rlhf.store.user_code import code_frozen

if TYPE_CHECKING:
    from ray_rlhf.driver.resuming import StartPoint
    from ray_rlhf.planning.plan import Plan
    from ray_rlhf.reporting.library_logs import LibraryLogs


class OpenRun(NamedTuple):
    """A checked plan, its locked folder, and where it starts from."""

    plan: Plan
    inputs: Record
    folder: RunFolder
    start: StartPoint
    notes: list[str]
    logs: LibraryLogs


@contextmanager
def opened(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    commits: Commits | None = None,
    scope: str = "",
    open_ended: bool = False,
) -> Iterator[OpenRun]:
    """Raises unless the run can start or go on, or has finished as it is. It loads no weights.

    An `open_ended` run is a user's own loop, which may bring its own rows and scores.
    """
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
        config, notes = check_config(with_steps_pinned(config), evaluates, own, open_ended)
        if not config.cluster.inline and (cause := why_inline()):
            config = with_values(config, {"cluster.inline": True})
            notes.append(f"This run is inline, as {cause}")
        commits |= {name: commit for name, commit in own.items() if name not in commits}
        folder.check(config)
        split = split_rows(config, data, eval_data, required=not open_ended)

        import_libraries()
        with gc_paused():
            from ray_rlhf.driver.resuming import find_start, inputs_of
            from ray_rlhf.planning.plan import make_plan
            from ray_rlhf.reporting.library_logs import LibraryLogs
            from ray_rlhf.rewards.teacher import ImageReading

        tokens_path = stack.enter_context(temporary_file())
        with (logs := LibraryLogs()).capturing():
            plan = make_plan(with_template_date(config, stored), split, tokens_path)
            if plan.data.has_images and plan.config.scorer_has_teacher:
                ImageReading(plan.config).check(x for row in plan.data.train for x in row.images)
            inputs = inputs_of(plan, split)
            lock()
            folder.check(config)
            start = find_start(plan, inputs, folder, scope, open_ended)
        notes = [*inherited_note(inherited), *split.notes, *notes]
        yield OpenRun(plan, inputs, folder, start, notes, logs)
