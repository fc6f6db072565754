"""A sweep, from its settings to a winner."""

import shutil
from contextlib import ExitStack

from rich.live import Live

from ray_rlhf import shelf
from ray_rlhf.commands.report import leave_report
from ray_rlhf.commands.sweep.checks import check_goal, doubts, witnesses
from ray_rlhf.commands.sweep.planner import Planner
from ray_rlhf.commands.train import check_own_gpus
from ray_rlhf.config.goal import Goal
from ray_rlhf.config.sweeps import Sweep
from ray_rlhf.data.rows import InMemory
from ray_rlhf.errors import RunError
from ray_rlhf.places import joined
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.sweeps import BEST, TABLE, SweepFolder


def run_sweep(sweep: Sweep, data: InMemory | None, eval_data: InMemory | None) -> str:
    """Return the sweep's place."""
    settings, terminal = sweep.settings, Terminal()
    folder, say = SweepFolder(settings.output_dir), terminal.say
    planner = Planner(sweep, data, eval_data, folder.spool)
    first, _ = witnesses(settings.space, planner.config)[0]  # before anything slow is imported
    check_own_gpus(first)
    folder.check()

    from ray_rlhf.cluster import hosts
    from ray_rlhf.commands.sweep.lanes import run_lanes
    from ray_rlhf.commands.sweep.ledger import Ledger
    from ray_rlhf.reporting.chatter import Chatter

    chatter = Chatter()
    with chatter.capturing(), shelf.keeping(), folder.held(say), ExitStack() as stack:
        folder.check()
        stack.callback(shutil.rmtree, folder.spool, ignore_errors=True)
        planned = witnesses(settings.space, planner.plan)
        goal = Goal.of(settings, planned[0].plan.config)
        for one in planned:
            check_goal(goal, one.plan)
        ledger = Ledger(sweep, goal, folder, planned[0].plan)
        say(*planned[0].plan.data.describe(), *planned[0].notes, *doubts(settings, goal))
        if ledger.left:
            folder.logs.mkdir(exist_ok=True)
            chatter.keep_in(folder.logs / "driver.log")
            configs, asked = [one.plan.config for one in planned], settings.max_concurrent
            most, on_cpus = (
                (ledger.left, 1) if asked == "auto" else (min(ledger.left, asked), asked)
            )
            lanes = stack.enter_context(hosts(configs, say, most, keeps=True, on_cpus=on_cpus))
            say(f"{ledger.left} trials to run, {len(lanes)} at a time, in {folder.place}")
            if (console := terminal.console).is_terminal:
                table = lambda: ledger.standings.table(console.width, console.height // 2)  # noqa: E731
                stack.enter_context(Live(console=console, get_renderable=table, transient=True))
            run_lanes(lanes, planner, ledger, say)
        ledger.write()
        leave_report(folder, say)

    terminal.console.print(ledger.standings.table(terminal.console.width))
    if not goal.ranked(ledger.trials):
        raise RunError(f"no trial can win; {joined(folder.place, TABLE)} says how each ended")
    say(*ledger.standings.verdict(), f"Its settings are in {joined(folder.place, BEST)}")
    return folder.place
