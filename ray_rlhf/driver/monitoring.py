"""Following a run: trackers, warnings and samples at each step, and its report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray_rlhf.config.secrets import redacted_settings
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import StepResult
from ray_rlhf.reporting.history import Histories
from ray_rlhf.reporting.live import Status, reporting
from ray_rlhf.reporting.page import page
from ray_rlhf.reporting.progress import sample_lines
from ray_rlhf.reporting.run_warnings import WarningMonitor
from ray_rlhf.reporting.trackers import TrackedRun
from ray_rlhf.reporting.tracking import tracking
from ray_rlhf.store.checkpoints import Checkpoint
from ray_rlhf.store.folder import RunFolder


@contextmanager
def monitoring(
    config: Config,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    say: Callable[[str], None],
    sweep: str | None = None,
    warned: set[str] | None = None,
) -> Iterator[Callable[[StepResult], None]]:
    """Yields a listener for each step.

    `sweep` names the sweep that the run is a trial of. Its trials share `warned`, so that each
    kind of warning is given once. The sweep's report follows them, so their own are written only
    at their ends.
    """
    warned = set() if warned is None else warned
    first = checkpoint.snapshot.step + 1 if checkpoint else 0
    monitor, settings = WarningMonitor(config), config.tracking
    for step, metrics in folder.journal.each_step():
        if step < first:
            monitor.check(step, metrics)
    name = f"{settings.name or sweep}/{folder.name}" if sweep else settings.name or folder.name
    run_id = folder.tracking_id() if settings.to else ""
    run = TrackedRun(run_id, settings.project, name, folder.path, redacted_settings(config))

    histories, printed = Histories(), first - 1

    def on_step(result: StepResult) -> None:
        nonlocal printed
        log(result.step, result.metrics)
        if result.step != printed:  # a stopped run sends its last step again, evaluated
            printed = result.step
            for line in sample_lines(result, config.train.print_samples):
                say(line)
        for warning in monitor.check(result.step, result.metrics):
            if warning.kind not in warned:
                warned.add(warning.kind)
                say(f"warning at step {warning.step}: {warning.text}")

    def report(status: Status) -> bytes:
        return page(folder.name, histories.read(folder.name, folder.path), {}, status)

    with (
        reporting(folder, report, say, live=not sweep),
        tracking(settings.to, run, folder.journal, say) as log,
    ):
        yield on_step
