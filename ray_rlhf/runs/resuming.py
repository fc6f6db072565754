"""Deciding whether to resume, restart or skip the run that is already in the output folder."""

import inspect
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray_rlhf.algorithms.custom import custom_class
from ray_rlhf.config.algorithms import CustomSettings
from ray_rlhf.config.base import not_auto, only_auto, with_values
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.paths import sibling_modules
from ray_rlhf.config.rewards import FunctionReward, HttpReward, JudgeReward
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.hardware import Hardware
from ray_rlhf.runs.checkpoints import Checkpoint, Origin
from ray_rlhf.runs.finished import BASE, INITIAL
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.identity import Identity
from ray_rlhf.training.plan import Plan

_AFRESH = "choose another output_dir, or add train.resume=false to move that run to previous/"
# With one of these changed, the checkpoint's tensors would not fit the run, even by force.
_SHAPES_CHECKPOINT = re.compile(
    r"(lora(\.(rank|expert_rank|targets|init|loftq_rounds).*?)?|rollout\.max_staleness"
    r"|algorithm\.(name|critic|continue_adapter|trains_on)"
    r"|model\.(name|num_layers_unfrozen|chat_template)) "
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
    if not checkpoint:
        return StartPoint(plan)

    stored = checkpoint.origin.settings
    if plan.config.model.quantization != "none":  # a run without this setting left them as they are
        stored = {"model.quantize_experts": False} | stored
    same = _as_begun(plan, stored)
    config = same.resolved(Hardware(cuda=False, native_bfloat16=False, threads=1), 0).config
    changes = Identity(config, plan.data.train.digest).changes(stored)
    done, steps, code = checkpoint.snapshot.step, not_auto(config.train.steps), _user_code(config)
    if steps < done:
        changes.append(f"train.steps is {steps}")
    same_code = code is not None and code == checkpoint.origin.reward_code
    if folder.finished and (steps <= done or _was_stopped(config, folder)):  # nothing to resume
        return StartPoint(plan, finished=same_code and not changes and not outdated)
    if folder.finished and changes and outdated:
        return StartPoint(plan)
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
    if code and not same_code:
        whose = (
            "The algorithm's or a reward's" if config.algorithm.name == "custom" else "A reward's"
        )
        whose = "A tool's, the environment's or a reward's" if config.env else whose
        notes.append(f"{whose} code or url has changed since then")
    if changes:
        notes.append(f"train.resume=force accepts that {'; '.join(changes)}")
        checkpoint = _without_cached_reference(checkpoint)
    return StartPoint(same, checkpoint, notes=notes, forced=changes)


def _was_stopped(config: Config, folder: RunFolder) -> bool:
    """Whether a callback ended this run early. It goes on once it has no callbacks."""
    if not config.callbacks or folder.stopped_at is None:
        return False
    return load_config(folder.path / "config.yaml").train.steps == config.train.steps


def _without_cached_reference(checkpoint: Checkpoint) -> Checkpoint:
    """DPO's and KTO's cached log-probs are of the rows and the model as they were."""
    return replace(checkpoint, snapshot=replace(checkpoint.snapshot, without_reference=True))


def origin(plan: Plan) -> Origin:
    return Origin(Identity(plan.config, plan.data.train.digest).values, _user_code(plan.config))


def _as_begun(plan: Plan, stored: dict[str, Any]) -> Plan:
    """Some `auto` settings stay what they first became, even on other hardware."""
    names = stored.keys() & {"model.dtype", "model.quantize_experts"}
    begun = only_auto(plan.config, {name: stored[name] for name in names})
    return replace(plan, config=with_values(plan.config, begun))


def _user_code(config: Config) -> str | None:
    """A fingerprint of the user's code and the rewards' URLs; None if any has no file."""
    parts: list[Path | bytes] = []
    for one in (*config.rewards, config.algorithm):
        if isinstance(one, HttpReward | JudgeReward):
            parts.append(one.url.encode())
        if isinstance(one, FunctionReward | CustomSettings):
            code = one.find() if isinstance(one, FunctionReward) else custom_class(one)
            source = getattr(inspect.getmodule(code), "__file__", None)
            if one.function or not source:
                return None
            parts += sibling_modules(Path(source)) if ".py:" in one.path else [Path(source)]
    if config.env and config.env.in_memory:
        return None
    for path in config.env.code_paths if config.env else ():
        source = path.rpartition(":")[0]
        parts += sibling_modules(Path(source)) if source.endswith(".py") else []
    return fingerprint(parts)
