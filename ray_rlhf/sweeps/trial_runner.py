"""Running a sweep's trials on warm workers."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ray_rlhf.cluster import Executor
from ray_rlhf.core.errors import ClusterBusy, RunError
from ray_rlhf.core.records import StepResult, is_evaluated
from ray_rlhf.core.redaction import scrub
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.loop import Loop
from ray_rlhf.driver.opening import OpenRun
from ray_rlhf.driver.resuming import StartPoint, find_start
from ray_rlhf.driver.running import running
from ray_rlhf.reporting.library_logs import LibraryLogs
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.sweeps.checks import check_reported
from ray_rlhf.sweeps.leaderboard import settings_of
from ray_rlhf.sweeps.planner import Planner
from ray_rlhf.sweeps.registry import TrialRegistry
from ray_rlhf.sweeps.trial import Trial


def run_trials(
    executors: list[Executor],
    planner: Planner,
    registry: TrialRegistry,
    say: Callable[..., None],
    logs: LibraryLogs,
) -> None:
    """Run all the remaining trials, with one thread and one `TrialRunner` for each executor."""
    interrupts, warned = Interrupts(), set[str]()
    first, *others = [
        TrialRunner(executor, planner, registry, interrupts, say, logs, warned)
        for executor in executors
    ]
    with interrupts.handling(), ThreadPoolExecutor(len(executors)) as threads:
        try:
            running = [threads.submit(runner.run) for runner in others]
            errors = [first.run(), *(future.result() for future in running)]
        finally:
            interrupts.quitting = True
    if interrupts.received:
        raise KeyboardInterrupt
    if registry.remaining:
        raise next(filter(None, errors))


@dataclass(frozen=True)
class TrialRunner:
    """Takes one trial after another from the registry, and trains each on the same workers."""

    executor: Executor
    planner: Planner
    registry: TrialRegistry
    interrupts: Interrupts
    say: Callable[..., None]
    logs: LibraryLogs
    warned: set[str]  # the warnings and workers' notices that any trial has given

    def run(self) -> ClusterBusy | None:
        """If the cluster has no room, return that error and leave the trial to other runners."""
        try:
            while not self.interrupts.received and (trial := self.registry.next_trial()):
                self._attempt(trial)
                self.interrupts.check(saving=True)
        except ClusterBusy as error:
            return error
        except KeyboardInterrupt:
            if not self.interrupts.received or self.interrupts.quitting:
                raise
        self.executor.release()
        return None

    def _attempt(self, trial: Trial) -> None:
        def say(line: str) -> None:
            self.say(f"trial {trial.name}: {line}")

        trial.status, trial.cause = "running", ""
        say(settings_of(trial))
        try:
            folder = RunFolder(self.registry.folder.trial_uri(trial))
            with folder.locked(say):
                self._train(trial, folder, say)
            if trial.last.value is None:
                raise RunError(f"its {self.registry.objective.metric} is missing, or not finite")
            trial.status = "stopped" if trial.stop_at else "finished"
        except ClusterBusy:
            self.registry.waiting.append(trial)
            raise
        except Exception as error:  # running out of memory takes many forms
            cause = str(error) if isinstance(error, RunError) else traceback.format_exc().rstrip()
            trial.status, trial.cause = "failed", scrub(cause)
        finally:
            self.registry.write()
        say(self.registry.leaderboard.outcome(trial))

    def _train(self, trial: Trial, folder: RunFolder, say: Callable[[str], None]) -> None:
        registry, objective = self.registry, self.registry.objective
        if folder.finished and trial.readings:  # only its status had not been saved
            return
        is_new = trial.number > registry.resumed and not trial.steps
        plan, inputs, _ = self.planner.plan(
            trial.values, {} if is_new else folder.settings_to_keep()
        )
        plan = replace(plan, config=plan.config.model_copy(update={"output_dir": folder.uri}))
        evaluates = bool(plan.data.held_out.prompts)
        if objective.metric == "kl/mean" or (objective.max_kl is not None and not evaluates):
            plan = replace(plan, measures_kl=True)
        trial.trainable = plan.trainable_size

        def record(result: StepResult) -> None:
            if plan.config.algorithm.name == "custom":
                check_reported(objective.metric, result)
            trial.steps = result.step
            trial.seconds += result.metrics.get("time/step", 0)
            # A step whose evaluation failed comes without it, and again on resuming.
            complete = is_evaluated(result.metrics) or not plan.data.held_out
            if complete and (not result.step or plan.config.evaluates_after(result.step)):
                registry.report(trial, result, plan.config)

        def stopped(step: int) -> bool:
            return trial.stop_at is not None and step >= trial.stop_at

        folder.check(plan.config)
        start = StartPoint() if is_new else find_start(plan, inputs, folder)
        run = OpenRun(plan, inputs, folder, start, [], self.logs)
        sweep = registry.folder.name
        with running(run, self.executor, say, self.interrupts, sweep, self.warned) as controller:
            plan = controller.plan
            registry.start(trial, plan)
            trial.steps = controller.step
            for note in start.notes:
                say(note)
            controller.listeners.insert(0, record)
            Loop(controller, stopped).train()
        step = folder.stopped_at
        if step and step != trial.last.step:  # by a callback, or by patience
            _, metrics = next(folder.journal.each_step(step))
            registry.record(trial, step, metrics, folder.journal.eval_scores(step))
