"""`train`: one run, from its config to a finished folder."""

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.core.importing import gc_paused
from ray_rlhf.core.storage import join_path
from ray_rlhf.data.rows import InMemory
from ray_rlhf.driver.checks import check_own_gpus
from ray_rlhf.driver.opening import OpenRun, opened
from ray_rlhf.reporting.progress import progress_display
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.best import BEST
from ray_rlhf.store.output import REPORT
from ray_rlhf.store.revision import Commits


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


def _train(run: OpenRun) -> None:
    with gc_paused():
        from ray_rlhf.driver.interrupts import Interrupts
        from ray_rlhf.driver.loop import Loop
        from ray_rlhf.driver.running import running_alone

    terminal, interrupts, config = Terminal(), Interrupts(), run.plan.config
    with run.logs.capturing(), running_alone(run, terminal.say, interrupts) as controller:
        terminal.say(*controller.plan.describe(), *run.notes)
        terminal.say(f"The run's folder is {run.folder.uri}", *run.start.notes)
        judges = [str(reward.id) for reward in config.rewards if reward.eval_only]
        steps, sets = not_auto(controller.config.train.steps), config.data.eval_sets
        with interrupts.handling(), progress_display(terminal, steps, judges, sets) as display:
            controller.listeners.insert(0, display)
            Loop(controller).train()
    if (run.folder.path / REPORT).is_file():
        terminal.say(f"The report is {join_path(run.folder.uri, REPORT)}")
