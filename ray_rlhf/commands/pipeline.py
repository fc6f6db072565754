"""Running a pipeline's stages one after another. A finished stage is not run again."""

import json
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_rlhf import migrations
from ray_rlhf.commands.train import train_one
from ray_rlhf.config.algorithms import CustomSettings, DistillSettings
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.paths import CODE_KEYS, check_paths, input_paths, matching_files, split_step
from ray_rlhf.config.stages import Stage, in_stage
from ray_rlhf.config.syntax import flatten
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.redaction import is_unchanged, sealed
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.runs.callbacks import check_callbacks
from ray_rlhf.runs.checks import check_rewards_given
from ray_rlhf.runs.files import write_into
from ray_rlhf.runs.finished import STAGE_RECORD, starting_model
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.identity import NEUTRAL
from ray_rlhf.runs.steps import with_steps_pinned
from ray_rlhf.storage import local_path


def train_stages(stages: list[Stage]) -> str:
    """Return the last stage's path or URI."""
    stages = [
        replace(one, config=with_steps_pinned(one.config, one.needs.values())) for one in stages
    ]
    _check(stages)
    terminal = Terminal()
    for stage in stages:
        folder, inputs, record = stage.config.output_dir, _inputs(stage), _finished_record(stage)
        changed = _changed(record, inputs)
        if record and not changed:
            terminal.say(f"Stage {stage.name} has finished already, in {folder}")
            continue
        again = f", again, as these have changed: {', '.join(changed)}" if changed else ""
        terminal.say(f"Stage {stage.name}{again}")
        with in_stage(stage.name):
            train_one(stage.config, outdated=bool(record))
        record = {"format": migrations.STAGE_FORMAT, "id": secrets.token_hex(8), "inputs": inputs}
        write_into(folder, STAGE_RECORD, json.dumps(record, indent=2).encode())
    return folder


def _check(stages: list[Stage]) -> None:
    """Check every stage first, so that a mistake in the last does not show only after hours."""
    due: list[tuple[Stage, Split]] = []
    for stage in stages:
        with in_stage(stage.name):
            config = stage.config
            check_rewards_given(config, config.data.holds_out)
            check_paths(config, skip=stage.needs.values())
            check_callbacks(config)
            RunFolder(config.output_dir).check(config)
            if not (record := _finished_record(stage)) or _changed(record, _inputs(stage)):
                due.append((stage, split_rows(config)))
    for stage, split in due:
        with in_stage(stage.name):
            _check_model_and_rewards(stage, split)


def _check_model_and_rewards(stage: Stage, split: Split) -> None:
    """Skips any model, teacher or reward that an earlier stage has yet to train."""
    from ray_rlhf.algorithms.custom import custom_class
    from ray_rlhf.data.prompts import PromptEncoder
    from ray_rlhf.envs.schemas import describe
    from ray_rlhf.models.adapter_model import AdapterModel
    from ray_rlhf.models.base import base_skeleton
    from ray_rlhf.models.teacher import with_teacher_placed
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.rewards.scorer import check_rewards
    from ray_rlhf.training.plan import encoder_of

    config, pending = stage.config, set(stage.needs.values())
    rewards = [one for one in config.rewards if getattr(one, "name", None) not in pending]
    model, algorithm = config.model, config.algorithm
    if model.adapter in pending:
        model = model.model_copy(update={"adapter": None})
    with LibraryLogs().capturing():
        if config.env:
            describe(config.env)
        if isinstance(algorithm, CustomSettings):
            custom_class(algorithm)
        if config.online or (split.eval and not config.classifies):
            check_rewards(config.model_copy(update={"rewards": rewards}), split.columns)
        if model.name not in pending and not config.continues_adapter:
            base = base_skeleton(starting_model(model), config.classifies)
            if isinstance(algorithm, DistillSettings) and algorithm.teacher not in pending:
                with_teacher_placed(config, base)
            AdapterModel(base, config, with_critic=False)
            if config.online:
                # These settings need no chat template, which an earlier stage may yet bring.
                plain = config.model_copy(update={"data": DataSettings(), "env": None})
                PromptEncoder(config, encoder_of(base, plain))


def _finished_record(stage: Stage) -> dict[str, Any]:
    folder = local_path(stage.config.output_dir)
    finished = stage.config.train.resume and Path(folder, stage.config.result_name).is_dir()
    may_stop = stage.config.callbacks or stage.config.train.patience
    goes_on = finished and not may_stop and RunFolder(folder).stopped_at
    return _read_record(folder) if finished and not goes_on else {}


def _read_record(uri: str) -> dict[str, Any]:
    path = Path(local_path(uri), STAGE_RECORD)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _inputs(stage: Stage) -> dict[str, Any]:
    """What determines a stage's result: its settings, its files and the stages that it names.

    Files count by their content and stages by their id, so a pipeline's folder may be moved.
    """
    unused = set() if "rollout" in stage.config.roles else {"rollout"}
    settings = stage.config.model_dump(mode="json", exclude=unused, exclude_defaults=True)
    inputs = flatten(settings | {"method": stage.config.algorithm.name})
    inputs = {dotted: value for dotted, value in inputs.items() if not NEUTRAL.fullmatch(dotted)}
    for dotted, path in input_paths(stage.config, uris=True):
        if dotted not in inputs:
            continue
        if inputs[dotted] in stage.needs.values():
            folder, step = split_step(inputs[dotted])
            inputs[dotted] = _read_record(folder).get("id")
            inputs |= {f"{dotted}'s step": step} if step else {}
        elif dotted.startswith("data.") or path.is_file():
            function = inputs[dotted].rpartition(":")[2] if CODE_KEYS.fullmatch(dotted) else ""
            inputs[dotted] = f"{_digest(path)} {function}".strip()
    return {dotted: sealed(dotted, value) for dotted, value in inputs.items()}


def _changed(record: dict[str, Any], inputs: dict[str, Any]) -> list[str]:
    """The inputs that differ from those of a finished stage; none if there is no record."""
    stored = migrations.stage_inputs(record, inputs)
    names = inputs | stored if record else {}
    return [name for name in names if not is_unchanged(name, stored.get(name), inputs.get(name))]


def _digest(pattern: Path) -> str:
    found = (
        path for one in matching_files(str(pattern)) for path in [one, *sorted(one.rglob("*"))]
    )
    return fingerprint(bytes.fromhex(fingerprint([path])) for path in found if path.is_file())
