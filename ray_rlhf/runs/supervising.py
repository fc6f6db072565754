"""The driver's loop: it stores the training loop's events, and restarts after a failure."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from ray_rlhf.cluster import Host
from ray_rlhf.cluster.sizing import reduce_learner_memory
from ray_rlhf.errors import EpisodeError, OutOfMemory, RunError, WorkerLost
from ray_rlhf.records import CheckpointSent, Command, FilePiece, Notice, ResultSent, StepResult
from ray_rlhf.runs.callbacks import Callbacks
from ray_rlhf.runs.checkpoints import Checkpoint
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.interrupts import Interrupts
from ray_rlhf.runs.resuming import origin
from ray_rlhf.training.lora_init import with_stored_init, write_init
from ray_rlhf.training.plan import Plan

StepListener = Callable[[StepResult], None]


@dataclass
class Supervisor:
    """Runs a plan on a host until its result is in `folder`, starting from `checkpoint`.

    Each step is stored, and then passed to the `listeners`, such as the progress bar, and to
    the user's callbacks. The run finishes early if a callback asks, or at a step for which
    `stop_early` is true.
    """

    host: Host
    plan: Plan
    folder: RunFolder
    checkpoint: Checkpoint | None
    say: Callable[[str], None]
    interrupts: Interrupts
    listeners: Sequence[StepListener] = ()
    stop_early: Callable[[int], bool] = lambda step: False

    def __post_init__(self) -> None:
        self.config, self.origin = self.plan.config, origin(self.plan)
        self.step, self.restarts, self.notices = 0, 0, set[str]()
        self.callbacks = Callbacks(self.config)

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
            except EpisodeError:
                if self.checkpoint:
                    self.say(f"Step {self._saved_step} is saved; to resume, give {again}")
                raise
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
        if interrupts.received or self.callbacks.error:
            if self.checkpoint and not folder.finished:
                self.say(f"Step {self._saved_step} is saved; to resume, give {again}")
            raise self.callbacks.error or KeyboardInterrupt
        if self.callbacks.stop_at is not None:
            self.say(f"A callback stopped the run after step {self.callbacks.stop_at}")
        self.callbacks.end(folder.uri)

    @property
    def _saved_step(self) -> int:
        return self.checkpoint.snapshot.step if self.checkpoint else 0

    def _attempt(self) -> None:
        """Train from the last checkpoint."""
        self.folder.rewind(self.checkpoint)
        self.step, start = self._saved_step, self.checkpoint.snapshot if self.checkpoint else None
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

    def _store(self, event: StepResult | FilePiece | CheckpointSent | ResultSent) -> None:
        if isinstance(event, FilePiece):
            self.folder.receive(event)
        elif isinstance(event, ResultSent):
            self.folder.finish(self.config.result_name)
        elif isinstance(event, CheckpointSent):
            keep = self.config.train.keep_checkpoints
            self.checkpoint, self.restarts = self.folder.save(event, self.origin, keep), 0
        else:
            self.folder.record(event, again=0 < event.step == self.step)
            self.step = event.step
            for listener in self.listeners:
                listener(event)
            self.callbacks.after(event)

    def _next_command(self) -> Command:
        command, stop_at = self.interrupts.next_command(), self.callbacks.stop_at
        if self.stop_early(self.step) or (stop_at is not None and self.step >= stop_at):
            return "finish"
        return "pause" if self.callbacks.error else command
