"""Starting an opened run, in the same way for `train`, a sweep's trial and a `Trainer`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray_rlhf.cluster import Executor, open_executor
from ray_rlhf.driver.controller import Controller
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.monitoring import monitoring
from ray_rlhf.driver.opening import OpenRun
from ray_rlhf.driver.resuming import prepare


@contextmanager
def running(
    run: OpenRun,
    executor: Executor,
    say: Callable[..., None],
    interrupts: Interrupts,
    sweep: str | None = None,
    told: set[str] | None = None,
) -> Iterator[Controller]:
    """A controller whose folder is ready, and whose steps reach the trackers and the report.

    The trials of a `sweep` share `told`, so that each warning and notice is given once.
    """
    folder, saved, told = run.folder, run.start.checkpoint, set() if told is None else told
    plan = executor.resolve(run.plan, interrupts.check)
    inputs = prepare(folder, run.start, run.plan, plan, run.inputs, say)
    with monitoring(plan.config, folder, saved, say, sweep, told) as monitor:
        controller = Controller(executor, plan, inputs, folder, saved, say, interrupts, told)
        controller.listeners.append(monitor)
        try:
            yield controller
        finally:
            controller.stop()


@contextmanager
def running_alone(
    run: OpenRun, say: Callable[..., None], interrupts: Interrupts
) -> Iterator[Controller]:
    """As `running`, on workers of the run's own."""
    with (
        run.plan.data.train.moved_to(run.folder.tokens_path),
        open_executor(run.plan.config, say) as executor,
        running(run, executor, say, interrupts) as controller,
    ):
        run.logs.write_to(run.folder.logs / "driver.log")
        yield controller
