"""The driver's loop: it stores the training loop's events, and restarts after a failure."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from ray_rlhf.cluster import Host
from ray_rlhf.cluster.sizing import reduce_learner_memory
from ray_rlhf.errors import OutOfMemory, RunError, WorkerLost
from ray_rlhf.records import (
    BestSent,
    CheckpointSent,
    Command,
    FilePiece,
    Notice,
    ResultSent,
    Snapshot,
    StepResult,
)
from ray_rlhf.runs.callbacks import Callbacks
from ray_rlhf.runs.checkpoints import Checkpoint
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.inputs import check_models_unchanged
from ray_rlhf.runs.interrupts import Interrupts
from ray_rlhf.runs.record import Record
from ray_rlhf.runs.resuming import evaluations_since_best
from ray_rlhf.training.best import criterion_of
from ray_rlhf.training.lora_init import with_stored_init, write_init
from ray_rlhf.training.plan import Plan

StepListener = Callable[[StepResult], None]


@dataclass
class Supervisor:
    """Runs a plan on a host until its result is in `folder`, starting from `checkpoint`.

    Each step is stored, and then passed to the `listeners`, such as the progress bar, and to
    the user's callbacks. The run finishes early if a callback asks, if `train.patience` is used up,
    or at a step for which `stop_early` is true.
    """

    host: Host
    plan: Plan
    record: Record  # of its inputs
    folder: RunFolder
    checkpoint: Checkpoint | None
    say: Callable[[str], None]
    interrupts: Interrupts
    listeners: Sequence[StepListener] = ()
    stop_early: Callable[[int], bool] = lambda step: False

    def __post_init__(self) -> None:
        self.config = self.plan.config
        self.step, self.restarts, self.notices = 0, 0, set[str]()
        self.callbacks, self.criterion = Callbacks(self.config), criterion_of(self.plan)
        self.since_best = set[int]()  # the steps that were evaluated after the best one

    def run(self) -> None:
        """Raises `KeyboardInterrupt` after saving, if the user interrupted the run."""
        config, folder, interrupts = self.config, self.folder, self.interrupts
        again = "the same command" + " without train.resume=false" * (not config.train.resume)
        if config.lora and config.corrects:
            if not self.checkpoint:
                self.say(f"Computing the adapter's start by {config.lora.init}")
                folder.save_init(partial(write_init, self.plan))
            self.plan = with_stored_init(self.plan, folder.path, folder.uri)
        while not (interrupts.received or folder.finished or self.callbacks.error):
            try:
                self._attempt()
            except OutOfMemory:
                interrupts.can_save = False
                self.plan, change = reduce_learner_memory(self.plan)
                self.say(
                    f"The learner ran out of GPU memory, and goes back to step {self._saved_step} "
                    f"with {change}"
                )
            except WorkerLost as cause:
                interrupts.can_save, self.restarts = False, self.restarts + 1
                if interrupts.received or folder.finished:
                    break
                if self.restarts > (most := config.cluster.max_restarts):
                    raise RunError(
                        f"{cause}, and cluster.max_restarts ({most}) is used up with no new "
                        f"checkpoint; see logs/. To resume, give {again}"
                    ) from None
                self.say(f"Going back to step {self._saved_step}, as {cause}")
            except Exception:
                self._say_saved(again)
                raise
        if interrupts.received or self.callbacks.error:
            self._say_saved(again)
            raise self.callbacks.error or KeyboardInterrupt
        if self.callbacks.stop_at is not None:
            self.say(f"A callback stopped the run after step {self.callbacks.stop_at}")
        elif self._out_of_patience and self.step != config.train.steps:
            count = len(self.since_best)
            self.say(
                f"The run stopped after step {self.step}, with no new best in {count} evaluations"
            )
        self.callbacks.end(folder.uri)

    def _say_saved(self, again: str) -> None:
        if self.checkpoint and not self.folder.finished:
            self.say(f"Step {self._saved_step} is saved; to resume, give {again}")

    @property
    def _out_of_patience(self) -> bool:
        patience = self.config.train.patience
        return patience is not None and len(self.since_best) >= patience

    @property
    def _saved_step(self) -> int:
        return self.checkpoint.snapshot.step if self.checkpoint else 0

    def _attempt(self) -> None:
        """Train from the last checkpoint."""
        check_models_unchanged(self.config, self.record)
        self.folder.rewind(self.checkpoint)
        self.step, self.since_best = self._saved_step, set()
        start = self._resumed(self.checkpoint.snapshot) if self.checkpoint else None
        with closing(
            self.host.run(self.plan, start, self.folder.path, self._next_command)
        ) as events:
            for event in events:
                if not isinstance(event, Notice):
                    self.interrupts.can_save = True
                    self._store(event)
                elif event.text not in self.notices:
                    self.notices.add(event.text)
                    self.say(event.text)

    def _resumed(self, snapshot: Snapshot) -> Snapshot:
        """With the best step so far, and the last step's record if its evaluation failed."""
        folder, step = self.folder, snapshot.step
        self.since_best = evaluations_since_best(self.plan, folder)
        due = self.plan.data.held_out and self.config.evaluates_after(step)
        unevaluated = folder.journal.unevaluated(step) if due else None
        return replace(snapshot, best=folder.best.current, unevaluated=unevaluated)

    def _store(
        self, event: StepResult | FilePiece | CheckpointSent | BestSent | ResultSent
    ) -> None:
        if isinstance(event, FilePiece):
            self.folder.receive(event)
        elif isinstance(event, BestSent):
            self.folder.keep_best(event)
            self.since_best.clear()
        elif isinstance(event, ResultSent):
            self.folder.finish(self.config.result_name)
        elif isinstance(event, CheckpointSent):
            keep = self.config.train.keep_checkpoints
            self.checkpoint, self.restarts = self.folder.save(event, self.record, keep), 0
        else:
            self.folder.record(event, again=0 < event.step == self.step)
            self.step = event.step
            if self.criterion and self.criterion.value(event.step, event.metrics) is not None:
                self.since_best.add(event.step)
            for listener in self.listeners:
                listener(event)
            self.callbacks.after(event)

    def _next_command(self) -> Command:
        command, stop_at = self.interrupts.next_command(), self.callbacks.stop_at
        stopped = stop_at is not None and self.step >= stop_at
        if stopped or self._out_of_patience or self.stop_early(self.step):
            return "finish"
        return "pause" if self.callbacks.error else command
