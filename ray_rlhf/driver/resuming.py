"""Deciding whether to resume, skip or refuse the run that is already in the output folder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ray_rlhf.config import migrations
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.marks import Effect
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.data.split import Split
from ray_rlhf.driver.best import criterion_of
from ray_rlhf.driver.inputs import Taken, data_fingerprints, fingerprints, up_to_date
from ray_rlhf.planning.auto import as_stored
from ray_rlhf.planning.plan import Plan
from ray_rlhf.store.checkpoints import Checkpoint
from ray_rlhf.store.finished import BASE, INITIAL
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.record import Change, Record, changes, changes_scores, listed, recorded_settings

_ANY_MACHINE = Hardware(cuda=False, native_bfloat16=False, threads=1)


@dataclass(frozen=True)
class StartPoint:
    checkpoint: Checkpoint | None = None  # None: from step 0
    finished: bool = False  # nothing is left to do
    notes: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)  # the changes that the run goes on with
    keeps_best: bool = True  # whether earlier evaluations still compare with later ones


def inputs_of(plan: Plan, split: Split, taken: Taken | None = None) -> Record:
    """All of the plan's record but its settings, which are complete only once it is resolved."""
    record = fingerprints(plan.config, taken) | data_fingerprints(plan.data, split)
    criterion = criterion_of(plan)
    return record | {"train.keep_best's metric": criterion and [criterion.metric, criterion.sign]}


def find_start(
    plan: Plan, inputs: Record, folder: RunFolder, scope: str = "", open_ended: bool = False
) -> StartPoint:
    """Changes nothing in the folder. `scope` is what an override for this run starts with.

    An `open_ended` run is a user's own loop, which has no last step.
    """
    if not plan.config.train.resume:
        return StartPoint()
    afresh = f"choose another output_dir, or add {scope}train.resume=false to move it to previous/"
    checkpoint, faults = folder.checkpoints.latest()
    if not checkpoint and faults:
        raise InputError(
            f"cannot resume in {folder.uri}: {'; '.join(faults)}. Restore it, {afresh}"
        )
    if not checkpoint and not folder.finished:
        began = folder.journal.last_step is not None
        return StartPoint(notes=["The run starts again, as it has no checkpoint"] if began else [])

    config = plan.resolved(_ANY_MACHINE, 0).config
    found = _changes(replace(plan, config=config), inputs, folder, checkpoint)
    done = checkpoint.snapshot.step if checkpoint else folder.journal.last_step or 0
    steps, forced = not_auto(config.train.steps), config.train.resume == "force"
    is_over = folder.finished and (steps <= done or (not forced and _stays_stopped(plan, folder)))
    if open_ended:
        steps, is_over = max(steps, done), False
    if is_over:
        found = [
            change
            for change in found
            if change.effect >= Effect.CODE and change.name != "train.steps"
        ]
    elif not checkpoint or steps < done:
        text = f"train.steps is {steps}" + ("" if checkpoint else ", and its checkpoints are gone")
        found.append(Change("train.steps", Effect.TENSORS, text))
    refused = [change for change in found if is_over or change.effect >= Effect.TRAINING]
    forcible = all(change.effect < Effect.TENSORS for change in refused)
    if refused and not (forced and forcible):
        problem = f"cannot resume the run in {folder.uri} from step {done}, as"
        purpose = "go on regardless"
        if is_over:
            problem, purpose = f"the run in {folder.uri} has finished, and now", "keep it as it is"
        force = f"add {scope}train.resume=force to {purpose}, " if forcible else ""
        raise InputError(f"{problem} {listed(refused)}. Undo that, {force}{afresh}")
    notes = [f"train.resume=force accepts that {listed(refused)}"] if refused else []
    if is_over or not checkpoint:
        notes += [f"It took {done} steps, and train.steps is now {steps}"] if steps < done else []
        return StartPoint(finished=True, notes=notes)

    for name in (INITIAL, BASE)[: config.corrects + config.rewrites_base]:
        if not (folder.path / name).is_dir():
            raise InputError(f"the run in {folder.uri} has lost its {name}/. Restore it, {afresh}")
    if mended := [
        change for change in found if change.effect == Effect.CODE or "callbacks." in change.name
    ]:
        notes.append(f"Since then, {listed(mended)}")
    if refused:  # DPO's and KTO's cached log-probs are of the rows and the model as they were
        snapshot = replace(checkpoint.snapshot, without_reference=True)
        checkpoint = replace(checkpoint, snapshot=snapshot)
    accepted = [change.text for change in found if change.effect >= Effect.CODE]
    if forced and folder.stopped_at:
        accepted.append("it had stopped early")
    criterion = criterion_of(plan)
    keeps_best = criterion and not any(
        changes_scores(x.name, criterion.metric, config) for x in found
    )
    notes = [*faults, f"Resuming from the checkpoint of step {done}", *notes]
    return StartPoint(checkpoint, notes=notes, accepted=accepted, keeps_best=bool(keeps_best))


def prepare(
    folder: RunFolder,
    start: StartPoint,
    plan: Plan,
    resolved: Plan,
    inputs: Record,
    say: Callable[[str], None],
) -> Record:
    """Make the folder ready for the run to go on from `start`, and return the run's record."""
    record, saved = recorded_settings(resolved.config) | inputs, start.checkpoint
    if earlier := folder.start(as_stored(resolved.config, plan.config), record, bool(saved)):
        say(f"The earlier {'result' if saved else 'run'} is now in {earlier}")
    folder.record_accepted(saved, start.accepted)
    if not start.keeps_best:
        folder.rewind(saved)
        if best := folder.best.current:
            say(
                "Later evaluations will not compare with the earlier ones, so the best step so far "
                f"({best.step}) is now in {folder.retire_best()}"
            )
    return record


def evaluations_since_best(plan: Plan, folder: RunFolder) -> set[int]:
    """The steps that use up `train.patience`. It starts anew when the run accepts a change."""
    best, criterion = folder.best.current, criterion_of(plan)
    if not (best and criterion):
        return set()
    since = max(best.step, folder.last_accepted_step)
    later = folder.journal.each_step(since + 1)
    return {step for step, line in later if criterion.value(step, line) is not None}


def _changes(
    plan: Plan, inputs: Record, folder: RunFolder, checkpoint: Checkpoint | None
) -> list[Change]:
    config = plan.config
    now = recorded_settings(config) | inputs
    stored = checkpoint.record if checkpoint else folder.stored_record()
    if migrations.is_former(stored) and (criterion := criterion_of(plan)):
        measured = criterion.metric, criterion.sign, plan.data.held_out
        is_same = migrations.has_same_best(folder.best.path, config, *measured)
        stored = stored | {"train.keep_best's metric": is_same and now["train.keep_best's metric"]}
    return changes(up_to_date(stored, now, config, folder.path), now, config)


def _stays_stopped(plan: Plan, folder: RunFolder) -> bool:
    """Whether `train.patience` or a callback ended this run early, and would do so again."""
    config = plan.config
    if folder.stopped_at is None:
        return False
    stored = load_config(folder.path / "config.yaml").train
    waited = len(evaluations_since_best(plan, folder))
    if stored.patience and waited >= stored.patience:
        is_stopped = bool(config.train.patience and waited >= config.train.patience)
    else:
        is_stopped = bool(config.callbacks)
    return is_stopped and stored.steps == config.train.steps
