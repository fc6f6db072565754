"""The training loop. An online step samples, scores and learns; an offline step only learns."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.core.errors import RunError, WorkerLost
from ray_rlhf.core.records import LoggedSample, Metrics, StepResult, is_evaluated
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.driver.callbacks import Callbacks
from ray_rlhf.driver.controller import Controller
from ray_rlhf.driver.dynamic_sampling import with_useful_groups
from ray_rlhf.driver.logged_samples import samples_to_log
from ray_rlhf.driver.metrics import step_metrics
from ray_rlhf.driver.resuming import evaluations_since_best
from ray_rlhf.driver.rollouts import Draw, ScoredBatch
from ray_rlhf.driver.score_watch import ScoreWatch

_SLOW_STEP_SECONDS = 10
StepOutput = tuple[Metrics, list[LoggedSample]]


class OnlineSteps:
    """The steps of an online algorithm."""

    def __init__(self, run: Controller) -> None:
        self.run, self.config, self.watch = run, run.config, ScoreWatch(run.config)
        self.pending: dict[int, Future[ScoredBatch]] = {}

    def take(self, step: int) -> StepOutput:
        drawn = self._sample_and_score(step)
        batch, metrics = self._refilled(drawn, step)
        metrics |= self.run.learn(batch, self.config.group_size)
        # Of the samples as they were first drawn, since dynamic sampling would bias the rewards.
        metrics |= step_metrics(drawn.samples, drawn.scores, self.config.group_size)
        return metrics, samples_to_log(self.config, drawn.samples, drawn.scores)

    def _sample_and_score(self, step: int) -> ScoredBatch:
        """Step t is always sampled from the weights after step t - 1 - `max_staleness`."""
        run, config, lag = self.run, self.config, self.config.rollout.max_staleness
        for due in range(step, min(step + lag, not_auto(config.train.steps)) + 1):
            if due not in self.pending:
                draw = Draw.for_step(config, run.rows(due), due, version=max(due - 1 - lag, 0))
                self.pending[due] = run.rollouts.submit(draw)
        batch = self.pending.pop(step).result()
        self.watch.check(batch.scores, step)
        return batch

    def _refilled(self, batch: ScoredBatch, step: int) -> tuple[ScoredBatch, Metrics]:
        """Dynamic sampling. Its prompts come from a shuffle of their own, so it has no state."""
        run, settings = self.run, self.config.algorithm
        assert isinstance(settings, OnlineSettings)
        if not settings.dynamic_sampling:
            return batch, {}

        def draw_more(number: int, count: int) -> ScoredBatch:
            rows = run.rows((step - 1) * settings.dynamic_rounds + number, Purpose.REFILL_ORDER)
            draw = Draw.for_step(self.config, rows[:count], step, batch.version, number)
            return run.rollouts.submit(draw).result()

        return with_useful_groups(batch, self.config.group_size, settings.dynamic_rounds, draw_more)


class OfflineSteps:
    def __init__(self, run: Controller) -> None:
        self.run = run

    def take(self, step: int) -> StepOutput:
        return self.run.learn_examples(self.run.rows(step)), []


class Loop:
    """Takes the run's remaining steps, with their evaluations and checkpoints.

    The run finishes early if a callback asks, if `train.patience` is used up, or at a step for
    which `stop_early` is true.
    """

    def __init__(
        self, run: Controller, stop_early: Callable[[int], bool] = lambda step: False
    ) -> None:
        self.run, self.config, self.stop_early = run, run.config, stop_early
        self.callbacks, self.evaluates = Callbacks(run.config), bool(run.plan.data.held_out)
        self.since_best = set[int]()  # the steps that were evaluated after the best one

    def train(self) -> None:
        """Raises `KeyboardInterrupt` after saving, if the user interrupted the run."""
        run = self.run
        try:
            while not (self._paused or run.folder.finished):
                try:
                    self._train_from_checkpoint()
                except WorkerLost as error:
                    if not run.interrupts.received:
                        run.recover(error)
        except Exception:
            self._save_after_error()
            raise
        if self._paused:
            self._say_saved()
            raise self.callbacks.error or KeyboardInterrupt
        self._say_why_it_stopped()
        self.callbacks.end(run.folder.uri)

    def _train_from_checkpoint(self) -> None:
        run, last, every = self.run, self.config.train.steps, self.config.train.checkpoint_every
        run.rewind()
        run.start()
        self.since_best = evaluations_since_best(run.plan, run.folder)
        steps = OnlineSteps(run) if self.config.online else OfflineSteps(run)
        if not self._stopped and (unevaluated := self._unevaluated()):
            self._report(unevaluated, evaluate=True)
        while not (run.step == last or self._stopped or self._paused):
            step, began = run.step + 1, run.workers.clock()
            with waiting(f"Step {step}") as wait:
                wait.delay = _SLOW_STEP_SECONDS
                metrics, samples = steps.take(step)
            metrics["time/step"] = run.workers.clock() - began
            result = StepResult(step, metrics, samples, [])
            self._report(result, evaluate=self.evaluates and self.config.evaluates_after(step))
            if every and step % every == 0:
                run.save()
        run.save()
        if run.step == last or self._stopped:
            run.finish()

    def _unevaluated(self) -> StepResult | None:
        """Step 0, or the checkpoint's step if its evaluation failed."""
        run = self.run
        if self.evaluates and not run.checkpoint:
            return StepResult(0, {}, [], [])
        is_due = self.evaluates and self.config.evaluates_after(run.step)
        return run.folder.journal.unevaluated(run.step) if is_due else None

    def _report(self, result: StepResult, evaluate: bool) -> None:
        run = self.run
        try:
            result = run.evaluated(result) if evaluate else result
        except Exception:
            if run.sound and result.step > run.recorded:
                self._record(result)  # so that the step can be saved, and evaluated on resuming
            raise
        self._record(result)
        if self._stopped and self.evaluates and not is_evaluated(result.metrics):
            self._record(run.evaluated(result))

    def _record(self, result: StepResult) -> None:
        run = self.run
        run.record(result)
        best, criterion = run.folder.best.current, run.criterion
        if best and best.step == result.step:
            self.since_best.clear()
        elif criterion and criterion.value(result.step, result.metrics) is not None:
            self.since_best.add(result.step)
        self.callbacks.after(result)

    @property
    def _paused(self) -> bool:
        return self.run.interrupts.received or self.callbacks.error is not None

    @property
    def _stopped(self) -> bool:
        step, stop_at = self.run.step, self.callbacks.stop_at
        asked = stop_at is not None and step >= stop_at
        return asked or self._out_of_patience or self.stop_early(step)

    @property
    def _out_of_patience(self) -> bool:
        patience = self.config.train.patience
        return patience is not None and len(self.since_best) >= patience

    def _save_after_error(self) -> None:
        """The first error is the one to show, also if saving fails."""
        if self.run.sound and self.run.recorded == self.run.step:
            with suppress(RunError):
                self.run.save()
        self._say_saved()

    def _say_saved(self) -> None:
        run, again = self.run, "the same command"
        if not self.config.train.resume:
            again += " without train.resume=false"
        if run.checkpoint and not run.folder.finished:
            run.say(f"Step {run.saved} is saved; to resume, give {again}")

    def _say_why_it_stopped(self) -> None:
        run = self.run
        if self.callbacks.stop_at is not None:
            run.say(f"A callback stopped the run after step {self.callbacks.stop_at}")
        elif self._out_of_patience and run.step != self.config.train.steps:
            count = len(self.since_best)
            run.say(
                f"The run stopped after step {run.step}, with no new best in {count} evaluations"
            )
