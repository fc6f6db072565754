"""The one controller of a run. `train`, a sweep's trials and the public `Trainer` all use it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from time import perf_counter
from typing import Any, Concatenate, ParamSpec

from ray_rlhf.cluster import Executor
from ray_rlhf.cluster.workers import Workers
from ray_rlhf.core import notices
from ray_rlhf.core.errors import NeighbourFailed, OutOfMemory, RunError, WorkerLost
from ray_rlhf.core.records import FilePiece, Metrics, StepResult, TrainingExample
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.shuffling import Purpose, mixed_rows_at, rows_at
from ray_rlhf.driver.best import criterion_of
from ray_rlhf.driver.evaluation import Evaluation, evaluate
from ray_rlhf.driver.inputs import check_models_unchanged
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.rollouts import Rollouts, ScoredBatch
from ray_rlhf.models.loading.classes import download_status
from ray_rlhf.planning.lora_init import with_stored_init, write_init
from ray_rlhf.planning.plan import Plan
from ray_rlhf.planning.sizing import reduce_learner_memory
from ray_rlhf.store.checkpoints import Checkpoint
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.record import Record
from ray_rlhf.training.rank import LearnerRank

P = ParamSpec("P")
StepListener = Callable[[StepResult], None]


@dataclass
class Controller:
    """Calls the workers of a resolved plan, and stores what they give in the run's `folder`.

    It is the only writer of that folder, so the workers of a run that died cannot damage it.
    """

    executor: Executor
    plan: Plan
    inputs: Record
    folder: RunFolder
    checkpoint: Checkpoint | None  # the latest
    say: Callable[..., None]
    interrupts: Interrupts
    told: set[str] = field(default_factory=set)  # the notices that the user has seen
    listeners: list[StepListener] = field(default_factory=list)  # each gets every recorded step
    # Given how to evaluate step 0, it returns the result. A sweep's trials share theirs.
    untrained: Callable[[Callable[[], Evaluation]], Evaluation] = call

    def __post_init__(self) -> None:
        self.config, self.criterion = self.plan.config, criterion_of(self.plan)
        self.step = self.recorded = self.saved
        self.restarts = 0  # since the latest checkpoint
        self._workers: Workers | None = None
        self._updating = False

    @property
    def saved(self) -> int:
        """The step of the latest checkpoint."""
        return self.checkpoint.snapshot.step if self.checkpoint else 0

    @property
    def sound(self) -> bool:
        """Whether the workers are up, and hold the weights of `step`."""
        return bool(self._workers and self._workers.sound and not self._updating)

    @property
    def workers(self) -> Workers:
        assert self._workers
        return self._workers

    def start(self) -> None:
        """Start the workers from the latest checkpoint."""
        self.stop()
        check_models_unchanged(self.config, self.inputs)
        if self.config.lora and self.config.corrects and self.plan.config.corrects:
            if not self.checkpoint:
                self.say(f"Computing the adapter's start by {self.config.lora.init}")
                self.folder.save_init(partial(write_init, self.plan))
            self.plan = with_stored_init(self.plan, self.folder.path, self.folder.uri)
        snapshot = self.checkpoint.snapshot if self.checkpoint else None
        downloaded = partial(download_status, self.config.model.name)
        with waiting("Starting the workers, and loading the models", status=downloaded):
            self._workers = self.executor.start(self.plan, snapshot, self.folder.logs, self)
        self.step, self._updating = self.saved, False
        self.rollouts = Rollouts(self.plan.config, self._workers)

    def rewind(self) -> None:
        """Have the folder forget the steps after the latest checkpoint."""
        self.folder.rewind(self.checkpoint)
        self.recorded = self.saved

    def stop(self) -> None:
        """An executor replaces workers that do not close cleanly."""
        if not self._workers:
            return
        try:
            self.rollouts.close()
            with suppress(RunError):
                self._workers.close(clean=not (self._updating or self.interrupts.quitting))
        finally:
            del self.rollouts
            self._workers = None
        self.tell_notices()

    def recover(self, error: WorkerLost) -> None:
        """Prepare for the next `start`. Raises if the run cannot go on."""
        self.stop()
        self.interrupts.can_save = False
        if isinstance(error, OutOfMemory):
            self.plan, change = reduce_learner_memory(self.plan)
            self.say(
                f"The learner ran out of GPU memory, and goes back to step {self.saved} "
                f"with {change}"
            )
            return
        self.restarts += not isinstance(error, NeighbourFailed)
        if self.restarts > (most := self.config.cluster.max_restarts):
            raise RunError(
                f"{error}, and cluster.max_restarts ({most}) is used up with no new checkpoint; "
                "see logs/"
            ) from None
        self.say(f"Going back to step {self.saved}, as {error}")

    def rows(self, step: int, purpose: Purpose = Purpose.ORDER) -> list[Any]:
        """The step's prompts, or an offline algorithm's examples."""
        config, rows = self.config, self.plan.data.train
        which = step, config.rows_per_step(len(rows)), config.seed, purpose
        if weights := config.data.weights:
            return rows.take(mixed_rows_at(self.plan.data.set_sizes, weights, *which))
        return rows.take(rows_at(range(len(rows)), *which))

    def learn(self, batch: ScoredBatch, group_size: int) -> Metrics:
        """One step of an online algorithm."""
        began, samples = perf_counter(), batch.samples
        metrics = self.update(LearnerRank.learn, samples, batch.scores, batch.version, group_size)
        seconds = perf_counter() - began
        tokens = sum(len(sequence.ids) for sample in samples for sequence in sample.sequences)
        timings = {"time/learn": seconds, "learn/tokens_per_second": tokens / seconds}
        return metrics | batch.timings | timings

    def learn_examples(self, examples: list[TrainingExample]) -> Metrics:
        """One step of an offline algorithm."""
        began = perf_counter()
        metrics = self.update(LearnerRank.learn_examples, examples)
        return metrics | {"learn/tokens_per_second": metrics["tokens"] / (perf_counter() - began)}

    def update(
        self, method: Callable[Concatenate[Any, P], Metrics], *args: P.args, **kwargs: P.kwargs
    ) -> Metrics:
        """Have the ranks take a step. If that fails, their state is unknown."""
        self._updating = True
        metrics = self.workers.call(method, *args, **kwargs)
        self.step, self._updating = self.step + 1, False
        return metrics

    def evaluated(self, result: StepResult) -> StepResult:
        """The latest step's result, with its evaluation on the held-out data."""
        with waiting("Evaluating"):
            compute = partial(evaluate, self.rollouts, self.plan.data.held_out, self.step)
            metrics, scores, samples = compute() if self.step else self.untrained(compute)
        metrics = result.metrics | metrics
        return replace(result, metrics=metrics, eval_samples=samples, eval_scores=scores)

    def record(self, result: StepResult) -> None:
        """Store the step's result, and its adapter if that is the best so far.

        A second result for the same step replaces the first.
        """
        self.tell_notices()
        self.folder.record(result, again=0 < result.step == self.recorded)
        self.recorded, self.interrupts.can_save = result.step, True
        for listener in self.listeners:
            listener(result)
        criterion, current = self.criterion, self.folder.best.current
        if criterion and (best := criterion.new_best(result.step, result.metrics, current)):
            self._receive_result()
            self.folder.keep_best(best)

    def save(self) -> None:
        """Write a checkpoint, unless this step has one."""
        if self.step <= self.saved:
            return
        counters = {}
        if self.config.algorithm.learns_from == "scores":
            counters["reward_moments"] = self.plan.data.reward_moments
        self.folder.discard_received()
        for sent in self.workers.stream(LearnerRank.checkpoint, counters):
            if isinstance(sent, FilePiece):
                self.folder.receive(sent)
            else:
                keep = self.config.train.keep_checkpoints
                self.checkpoint, self.restarts = self.folder.save(sent, self.inputs, keep), 0

    def finish(self) -> None:
        """Write the trained adapter or model."""
        self._receive_result()
        self.folder.finish(self.config.result_name)

    def check(self) -> None:
        """After one Ctrl-C, a wait goes on only if there is a step to save."""
        self.interrupts.check(saving=self._workers is not None)
        self.tell_notices()

    def notify(self, text: str) -> None:
        if text not in self.told:
            self.told.add(text)
            self.say(text)

    def tell_notices(self) -> None:
        for text in notices.take():
            self.notify(text)

    def _receive_result(self) -> None:
        self.folder.discard_received()
        for piece in self.workers.stream(LearnerRank.export, self.plan.base_name):
            self.folder.receive(piece)
