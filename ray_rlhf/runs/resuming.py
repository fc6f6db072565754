"""Deciding whether to resume, restart or skip the run that is already in the output folder."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ray_rlhf import migrations
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.hardware import Hardware
from ray_rlhf.runs.checkpoints import Checkpoint, Origin
from ray_rlhf.runs.finished import BASE, INITIAL
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.identity import Identity
from ray_rlhf.runs.inheriting import inherit
from ray_rlhf.runs.user_code import code_fingerprint, is_same_code
from ray_rlhf.training.plan import Plan

_AFRESH = "choose another output_dir, or add train.resume=false to move that run to previous/"
# With one of these changed, the checkpoint's tensors would not fit the run, even by force.
_SHAPES_CHECKPOINT = re.compile(
    r"(lora(\.(rank|expert_rank|targets|init|loftq_rounds).*?)?|rollout\.max_staleness"
    r"|algorithm\.(name|critic|continue_adapter|trains_on)"
    r"|model\.(name|name's config.json|num_layers_unfrozen|chat_template)) "
)


@dataclass(frozen=True)
class StartPoint:
    plan: Plan
    checkpoint: Checkpoint | None = None  # None: from step 0
    finished: bool = False  # nothing is left to do
    notes: list[str] = field(default_factory=list)
    forced: list[str] = field(default_factory=list)  # the changes that `resume: force` accepted


def find_start(plan: Plan, folder: RunFolder, outdated: bool) -> StartPoint:
    """Changes nothing in the folder. `outdated` marks a finished stage whose inputs changed."""
    if not plan.config.train.resume:
        return StartPoint(plan)
    checkpoint, faults = folder.checkpoints.latest()
    if not checkpoint and faults:
        raise InputError(
            f"cannot resume in {folder.uri}: {'; '.join(faults)}. Restore it, {_AFRESH}"
        )
    if not checkpoint and not folder.finished:
        began = bool(folder.journal.steps())
        return _afresh(plan, "it has no checkpoint") if began else StartPoint(plan)

    stored = checkpoint.origin if checkpoint else _origin_without_checkpoint(plan, folder)
    settings = migrations.unhidden(stored.settings, lambda: _in_config_file(plan, folder))
    same, config, changes = _compared(plan, settings)
    done = checkpoint.snapshot.step if checkpoint else max(folder.journal.steps(), default=0)
    steps, same_code = not_auto(config.train.steps), is_same_code(config, stored.reward_code)
    changed_code = [] if same_code else [_changed_code(config)]
    if folder.finished and (steps <= done or _was_stopped(config, folder)):  # nothing to resume
        reasons = [one for one in changes if not one.startswith("train.steps ")] + changed_code
        if reasons or outdated:
            return _afresh(plan, *reasons or ["its inputs have changed"])
        more = [f"It took {done} steps, and train.steps is now {steps}"] * (steps < done)
        return StartPoint(plan, finished=True, notes=more)
    if not checkpoint:
        return _afresh(plan, f"train.steps is {steps}, and its checkpoints are gone")
    if folder.finished and changes and outdated:
        return _afresh(plan, *changes)
    if steps < done:
        changes.append(f"train.steps is {steps}")
    forcible = not any(map(_SHAPES_CHECKPOINT.match, changes)) and steps >= done
    if changes and not (forcible and config.train.resume == "force"):
        force = "add train.resume=force to go on regardless, " * forcible
        raise InputError(
            f"cannot resume the run in {folder.uri} from step {done}, as "
            f"{'; '.join(changes[:5])}. Undo that, {force}{_AFRESH}"
        )
    for name in (INITIAL, BASE)[: config.corrects + config.rewrites_base]:
        if not (folder.path / name).is_dir():
            raise InputError(f"the run in {folder.uri} has lost its {name}/. Restore it, {_AFRESH}")
    notes = [*faults, f"Resuming from the checkpoint of step {done}"]
    if changed_code and code_fingerprint(config):
        notes.append(f"{changed_code[0].capitalize()} since then")
    if changes:
        notes.append(f"train.resume=force accepts that {'; '.join(changes)}")
        checkpoint = _without_cached_reference(checkpoint)
    return StartPoint(same, checkpoint, notes=notes, forced=changes)


def _afresh(plan: Plan, *reasons: str) -> StartPoint:
    return StartPoint(plan, notes=[f"The run starts again, as {'; '.join(reasons[:5])}"])


def _compared(plan: Plan, stored: dict[str, Any]) -> tuple[Plan, Config, list[str]]:
    """The plan as the run began, its resolved config, and how that differs from the stored one."""
    same = replace(plan, config=inherit(plan.config, stored)[0])
    config = same.resolved(Hardware(cuda=False, native_bfloat16=False, threads=1), 0).config
    return same, config, Identity(config, plan.data.train.digest).changes(stored)


def _origin_without_checkpoint(plan: Plan, folder: RunFolder) -> Origin:
    """If a run stored nothing but config.yaml, its data and code are taken to be the same."""
    if stored := folder.checkpoints.origin():
        return stored
    return Origin(_in_config_file(plan, folder), code_fingerprint(plan.config))


def _in_config_file(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    return Identity(load_config(folder.path / "config.yaml"), plan.data.train.digest).values


def _changed_code(config: Config) -> str:
    if not code_fingerprint(config):
        return "code that is passed in memory may have changed"
    whose = "the algorithm's or a reward's" if config.algorithm.name == "custom" else "a reward's"
    whose = "a tool's, the environment's or a reward's" if config.env else whose
    return f"{whose} code or url has changed"


def _was_stopped(config: Config, folder: RunFolder) -> bool:
    """Whether a callback or `train.patience` ended this run early. Without them, it goes on."""
    if not (config.callbacks or config.train.patience) or folder.stopped_at is None:
        return False
    return load_config(folder.path / "config.yaml").train.steps == config.train.steps


def _without_cached_reference(checkpoint: Checkpoint) -> Checkpoint:
    """DPO's and KTO's cached log-probs are of the rows and the model as they were."""
    return replace(checkpoint, snapshot=replace(checkpoint.snapshot, without_reference=True))


def origin(plan: Plan) -> Origin:
    return Origin(
        Identity(plan.config, plan.data.train.digest).values, code_fingerprint(plan.config)
    )
