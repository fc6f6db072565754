"""What follows a run beside its files: alarms, trackers and, at its end, the report."""

from collections.abc import Callable, Generator
from contextlib import closing

from ray_rlhf.commands.report import leave_report
from ray_rlhf.config.identity import shown_settings
from ray_rlhf.config.settings import Config
from ray_rlhf.records import StepResult
from ray_rlhf.reporting.alarms import Watch
from ray_rlhf.reporting.trackers import Tracked
from ray_rlhf.reporting.tracking import tracking
from ray_rlhf.store.checkpoints import Checkpoint
from ray_rlhf.store.folder import RunFolder


def watched(
    results: Generator[StepResult, None, None],
    config: Config,
    folder: RunFolder,
    saved: Checkpoint | None,
    say: Callable[[str], None],
    sweep: str | None = None,
) -> Generator[StepResult, None, None]:
    first, watch, settings = saved.snapshot.step + 1 if saved else 0, Watch(config), config.tracking
    for step, metrics in folder.journal.steps().items():
        if step < first:
            watch.see(step, metrics)
    name = f"{settings.name or sweep}/{folder.name}" if sweep else settings.name or folder.name
    identity = folder.tracking_id() if settings.to else ""
    run = Tracked(identity, settings.project, name, folder.path, shown_settings(config), first)
    try:
        with tracking(settings.to, run, say) as log, closing(results):
            for result in results:
                log(result.step, result.metrics)
                yield result
                for alarm in watch.see(result.step, result.metrics):
                    say(f"warning at step {alarm.step}: {alarm.text}")
    except Exception:
        leave_report(folder, say)
        raise
    leave_report(folder, say)
