"""Running a sweep's trials on warm workers, in batches where they can share them."""

import math
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from ray_rlhf.cluster import Executor
from ray_rlhf.cluster.trial_batch import TrialBatch
from ray_rlhf.core.errors import ClusterBusy, RunError, first_line
from ray_rlhf.core.records import StepResult, is_evaluated
from ray_rlhf.core.redaction import scrub
from ray_rlhf.core.waiting import waiting
from ray_rlhf.driver.evaluation import Evaluation
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.loop import Loop
from ray_rlhf.driver.opening import OpenRun
from ray_rlhf.driver.resuming import StartPoint, find_start
from ray_rlhf.driver.running import running
from ray_rlhf.models.loading.classes import download_status
from ray_rlhf.planning.batching import MOST_TRIALS, BatchPlan, plan_batch, why_in_turn
from ray_rlhf.reporting.library_logs import LibraryLogs
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.record import Record
from ray_rlhf.sweeps.baseline import Baselines
from ray_rlhf.sweeps.checks import check_reported
from ray_rlhf.sweeps.leaderboard import settings_of
from ray_rlhf.sweeps.planner import Planned, Planner
from ray_rlhf.sweeps.registry import TrialRegistry
from ray_rlhf.sweeps.search import RANDOM_AT_FIRST
from ray_rlhf.sweeps.settings import SweepSettings
from ray_rlhf.sweeps.trial import Trial


def run_trials(
    executors: list[Executor],
    planner: Planner,
    registry: TrialRegistry,
    say: Callable[..., None],
    logs: LibraryLogs,
) -> None:
    """Run all the remaining trials, with one thread and one `TrialRunner` for each executor."""
    interrupts, warned, baselines = Interrupts(), set[str](), Baselines()
    share = math.ceil(registry.remaining / len(executors))
    first, *others = [
        TrialRunner(executor, planner, registry, interrupts, say, logs, warned, baselines, share)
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
    baselines: Baselines
    share: int  # of the trials, for each runner
    planned: dict[int, Planned] = field(default_factory=dict)  # by trial, until it starts

    def run(self) -> ClusterBusy | None:
        """If the cluster has no room, return that error and leave the trial to other runners."""
        try:
            while not self.interrupts.received and (trial := self.registry.next_trial()):
                if batch := self._batch_for(trial):
                    self._run_batch(batch, trial)
                else:
                    self._attempt(trial, self.executor)
                self.interrupts.check(saving=True)
        except ClusterBusy as error:
            return error
        except KeyboardInterrupt:
            self._raise_if_quitting()
        self.executor.release()
        return None

    def check(self) -> None:
        """With `say` and `notify`, this makes it the observer of a batch's workers."""
        self.interrupts.check(saving=self.interrupts.can_save)

    def notify(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            self.say(text)

    def _raise_if_quitting(self) -> None:
        if not self.interrupts.received or self.interrupts.quitting:
            raise KeyboardInterrupt

    def _batch_for(self, trial: Trial) -> TrialBatch | None:
        """With its workers up. None if the trial is to run by itself, which reports its faults."""
        settings, executor = self.registry.sweep.settings, self.executor
        asked = settings.batch_trials
        most = min(_most_at_once(settings) if asked == "auto" else asked, self.share)
        if (most := min(most, 1 + self.registry.remaining)) < 2:
            return None
        try:
            plan = self._plan(trial).plan
            if cause := why_in_turn(plan.config):
                if asked != "auto":
                    self.notify(f"Trials run in turn, as {cause}")
                return None
            executor.resolve(plan, self.interrupts.check)
            corners, found = self.planner.corners, (executor.hardware, executor.gpus)
            batch = plan_batch(plan, corners, most, asked != "auto", *found)
        except ClusterBusy:
            self.registry.waiting.append(trial)
            raise
        except RunError:
            return None
        return self._started(batch, trial) if batch else None

    def _started(self, plan: BatchPlan, first: Trial) -> TrialBatch | None:
        """The workers have the first trial's settings, whose fault must not fail the others."""
        batch = TrialBatch(self.executor, plan, self.registry.folder.logs, self)
        downloaded = partial(download_status, plan.host.config.model.name)
        try:
            with waiting("Starting the workers, and loading the models", status=downloaded):
                batch.start_host()
        except ClusterBusy:
            self.registry.waiting.append(first)
            raise
        except Exception as error:  # the user's own classes are built there
            cause = scrub(first_line(error))
            self.say(f"trial {first.name}: runs by itself, as its batch did not start ({cause})")
            return None
        return batch

    def _run_batch(self, batch: TrialBatch, first: Trial) -> None:
        given, size = [first], batch.plan.size

        def fits(trial: Trial) -> bool:
            try:
                return batch.plan.takes(self._plan(trial).plan)
            except RunError:  # it fails as soon as it starts
                return True

        def take() -> Trial | None:
            return given.pop() if given else self.registry.next_trial(fits, size)

        def fill_place() -> None:
            try:
                while not self.interrupts.received and (trial := take()):
                    self._attempt(trial, batch)
            except KeyboardInterrupt:  # the others still have a step to save
                self._raise_if_quitting()

        self.notify(f"Up to {size} trials sample in one batch")
        batch.run(fill_place)

    def _plan(self, trial: Trial, locked: RunFolder | None = None) -> Planned:
        """A trial that has begun keeps its stored settings, and locking downloads those."""
        if trial.number not in self.planned:
            stored: Record = {}
            if not self._is_new(trial):
                folder = locked or RunFolder(self.registry.folder.trial_uri(trial))
                with nullcontext() if locked else folder.locked(self.say):
                    stored = folder.settings_to_keep()
            self.planned[trial.number] = self.planner.plan(trial.values, stored)
        return self.planned[trial.number]

    def _is_new(self, trial: Trial) -> bool:
        return trial.number > self.registry.resumed and not trial.steps

    def _attempt(self, trial: Trial, executor: Executor) -> None:
        def say(line: str) -> None:
            self.say(f"trial {trial.name}: {line}")

        trial.status, trial.cause = "running", ""
        say(settings_of(trial))
        try:
            folder = RunFolder(self.registry.folder.trial_uri(trial))
            with folder.locked(say):
                self._train(trial, folder, executor, say)
            if trial.last.value is None:
                raise RunError(f"its {self.registry.objective.metric} is missing, or not finite")
            trial.status = "stopped" if trial.stop_at else "finished"
        except (ClusterBusy, KeyboardInterrupt):  # a busy cluster interrupts a batch's others
            self.registry.waiting.append(trial)
            raise
        except Exception as error:  # running out of memory takes many forms
            cause = str(error) if isinstance(error, RunError) else traceback.format_exc().rstrip()
            trial.status, trial.cause = "failed", scrub(cause)
        finally:
            self.registry.write()
        say(self.registry.leaderboard.outcome(trial))

    def _train(
        self, trial: Trial, folder: RunFolder, executor: Executor, say: Callable[[str], None]
    ) -> None:
        registry, objective = self.registry, self.registry.objective
        if folder.finished and trial.readings:  # only its status had not been saved
            return
        is_new, (plan, inputs, _) = self._is_new(trial), self._plan(trial, folder)
        del self.planned[trial.number]
        depths = {own.config.model.num_layers_unfrozen for own in self.planner.corners}
        config = plan.config.model_copy(update={"output_dir": folder.uri})
        plan = replace(plan, config=config, depths=tuple(sorted(depths)))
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

        def untrained(evaluate: Callable[[], Evaluation]) -> Evaluation:
            with executor.alone() if isinstance(executor, TrialBatch) else nullcontext():
                return self.baselines.of(plan.config, evaluate)

        folder.check(plan.config)
        start = StartPoint() if is_new else find_start(plan, inputs, folder)
        run = OpenRun(plan, inputs, folder, start, [], self.logs)
        sweep = registry.folder.name
        with running(run, executor, say, self.interrupts, sweep, self.warned) as controller:
            plan, controller.untrained = controller.plan, untrained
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


def _most_at_once(settings: SweepSettings) -> int:
    """Optuna needs earlier trials' scores, unless it is going to try every point."""
    if settings.search != "optuna" or settings.count == settings.points:
        return MOST_TRIALS
    return min(max(RANDOM_AT_FIRST, settings.count // 3), MOST_TRIALS)
