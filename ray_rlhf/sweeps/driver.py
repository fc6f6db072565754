"""A sweep, from its settings to a winner."""

import shutil
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rich.live import Live

from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.storage import join_path
from ray_rlhf.data.rows import InMemory
from ray_rlhf.driver.checks import check_own_gpus
from ray_rlhf.models.loading import cache
from ray_rlhf.reporting.live import reporting
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.files import stored_settings
from ray_rlhf.store.inheriting import inherit, inherited_note
from ray_rlhf.store.output import REPORT
from ray_rlhf.store.revision import stored_commits
from ray_rlhf.store.user_code import code_frozen
from ray_rlhf.sweeps.checks import check_objective, check_one_reward, check_space, fairness_notes
from ray_rlhf.sweeps.folder import BEST, TABLE, SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.planner import Planner
from ray_rlhf.sweeps.report import live_report
from ray_rlhf.sweeps.settings import Sweep
from ray_rlhf.sweeps.trial import any_trained


def run_sweep(sweep: Sweep, data: InMemory | None, eval_data: InMemory | None) -> str:
    """Returns the sweep's path or URI."""
    settings, terminal = sweep.settings, Terminal()
    folder, say = SweepFolder(settings.output_dir), terminal.say
    checked = Planner(sweep, data, eval_data, folder.tokens_path).config
    first, _ = check_space(settings.space, checked)[0]  # before anything slow is imported
    check_own_gpus(first)
    folder.check()

    import_libraries()
    from ray_rlhf.cluster import open_executors
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.sweeps.registry import TrialRegistry
    from ray_rlhf.sweeps.trial_runner import run_trials

    library_logs = LibraryLogs()
    with library_logs.capturing(), cache.enabled(), folder.locked(say), ExitStack() as stack:
        stack.enter_context(code_frozen())
        folder.check()
        stack.callback(shutil.rmtree, folder.tokens_path, ignore_errors=True)
        sweep = replace(sweep, inherited=_inherited(first, sweep, folder))
        say(*inherited_note(sweep.inherited))
        planner = Planner(sweep, data, eval_data, folder.tokens_path)
        planner.earlier = stored_settings(planner.first_trial)
        if has_begun := any_trained(folder.read()[1]):
            if not first.train.resume:
                raise InputError(
                    f"train.resume=false: {folder.uri} holds a sweep's results. To start again, "
                    "choose another output_dir; to continue it, set train.resume=true"
                )
            planner.commits = folder.commits() or stored_commits(planner.earlier)
        planned = check_space(settings.space, planner.plan)
        planner.corners = [point.plan for point in planned]
        objective = Objective.of(settings, planned[0].plan.config)
        for point in planned:
            check_objective(objective, point.plan)
        if not has_begun:
            check_one_reward(objective, planned)
        registry = TrialRegistry(sweep, objective, folder, planned, planner.commits)
        say(
            *planned[0].plan.data.describe(),
            *planned[0].notes,
            *fairness_notes(settings, objective),
        )

        def snapshot() -> Leaderboard:
            with registry.lock:
                return deepcopy(registry.leaderboard)

        stack.enter_context(reporting(folder, live_report(folder, snapshot), say))
        if registry.remaining:
            folder.logs.mkdir(exist_ok=True)
            library_logs.write_to(folder.logs / "driver.log")
            configs, asked = [one.plan.config for one in planned], settings.max_concurrent
            most, without_gpus = registry.remaining, 1
            if asked != "auto":
                most, without_gpus = min(most, asked), asked
            executors = stack.enter_context(open_executors(configs, say, most, True, without_gpus))
            groups = f"{len(executors)} group{'s' * bool(executors[1:])} of workers"
            say(f"{registry.remaining} trials to run on {groups}, in {folder.uri}")
            if (console := terminal.console).is_terminal:
                table = lambda: registry.leaderboard.table(console.width, console.height // 2)  # noqa: E731
                stack.enter_context(Live(console=console, get_renderable=table, transient=True))
            say(f"The report is {join_path(folder.uri, REPORT)}")
            run_trials(executors, planner, registry, say, library_logs)
        registry.write()

    terminal.console.print(registry.leaderboard.table(terminal.console.width))
    if not objective.ranked(registry.trials):
        raise RunError(f"no trial can win; {join_path(folder.uri, TABLE)} says how each ended")
    say(*registry.leaderboard.verdict(), f"Its settings are in {join_path(folder.uri, BEST)}")
    return folder.uri


def _inherited(config: Config, sweep: Sweep, folder: SweepFolder) -> dict[str, Any]:
    """The stored trials' values of the settings that are neither set nor searched."""
    basis, trials = folder.read()
    if not any_trained(trials):
        return {}
    searched = tuple(f"{key}." for key in sweep.settings.space)
    shared = {name: value for name, value in basis.items() if not f"{name}.".startswith(searched)}
    return inherit(config, shared)[1]
