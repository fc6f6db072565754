"""A pipeline's stages, one after another. One that has finished is not run again."""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from ray_rlhf.commands.train import check_rewards_given, train_one
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.identity import NEUTRAL, flat
from ray_rlhf.config.paths import check_paths, input_paths, matching_files
from ray_rlhf.config.runs import STAMP, starting_model
from ray_rlhf.config.stages import Stage, in_stage
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.places import fetched
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.files import write_into
from ray_rlhf.store.folder import RunFolder


def train_stages(stages: list[Stage]) -> str:
    """Return the last stage's place."""
    _check(stages)
    terminal = Terminal()
    for stage in stages:
        folder, inputs = stage.config.output_dir, _inputs(stage)
        stamp = _stamp(stage)
        if stamp.get("inputs") == inputs:
            terminal.say(f"Stage {stage.name} has finished already, in {folder}")
            continue
        changed = [name for name in inputs if stamp and stamp["inputs"].get(name) != inputs[name]]
        again = f", again, as these have changed: {', '.join(changed)}" if changed else ""
        terminal.say(f"Stage {stage.name}{again}")
        with in_stage(stage.name):
            train_one(stage.config, outdated=bool(stamp))
        stamp = {"format": 1, "id": secrets.token_hex(8), "inputs": inputs}
        write_into(folder, STAMP, json.dumps(stamp, indent=2).encode())
    return folder


def _check(stages: list[Stage]) -> None:
    """So that a slip in the last stage does not show only after hours."""
    due: list[tuple[Stage, Split]] = []
    for stage in stages:
        with in_stage(stage.name):
            config = stage.config
            check_rewards_given(config, bool(config.data.eval or config.data.eval_fraction))
            check_paths(config, but=stage.needs.values())
            RunFolder(config.output_dir).check(config)
            if _stamp(stage).get("inputs") != _inputs(stage):
                due.append((stage, split_rows(config)))
    for stage, split in due:
        with in_stage(stage.name):
            _rehearse(stage, split)


def _rehearse(stage: Stage, split: Split) -> None:
    """Check the model and the rewards, as far as they are not those of earlier stages."""
    from ray_rlhf.data.prompts import PromptMaker
    from ray_rlhf.models.base import base_skeleton
    from ray_rlhf.models.roles import Overlaid
    from ray_rlhf.reporting.chatter import Chatter
    from ray_rlhf.rewards.scorer import check_rewards
    from ray_rlhf.training.plan import encoder_of

    config, unmade = stage.config, set(stage.needs.values())
    rewards = [one for one in config.rewards if getattr(one, "name", None) not in unmade]
    model = config.model
    if model.adapter in unmade:
        model = model.model_copy(update={"adapter": None})
    with Chatter().capturing():
        if config.online or (split.eval and not config.classifies):
            check_rewards(config.model_copy(update={"rewards": rewards}), split.columns)
        if model.name not in unmade and not config.continues_adapter:
            base = base_skeleton(starting_model(model), config.classifies)
            Overlaid(base, config, with_critic=False)
            if config.online:
                plain = config.model_copy(update={"data": DataSettings()})  # needs no template
                PromptMaker(config, encoder_of(base, plain))


def _stamp(stage: Stage) -> dict[str, Any]:
    folder = fetched(stage.config.output_dir)
    stands = stage.config.train.resume and Path(folder, stage.config.result_name).is_dir()
    return _read_stamp(folder) if stands else {}


def _read_stamp(place: str) -> dict[str, Any]:
    path = Path(fetched(place), STAMP)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _inputs(stage: Stage) -> dict[str, Any]:
    """What a stage's result follows from: its settings, its files and the stages that it names.

    Files count by their content and stages by their id, so a pipeline may be moved.
    """
    unused = set() if "rollout" in stage.config.roles else {"rollout"}
    settings = stage.config.model_dump(mode="json", exclude=unused, exclude_defaults=True)
    inputs = flat(settings | {"method": stage.config.algorithm.name})
    inputs = {dotted: value for dotted, value in inputs.items() if not NEUTRAL.fullmatch(dotted)}
    for dotted, path in input_paths(stage.config, addresses=True):
        if inputs[dotted] in stage.needs.values():
            inputs[dotted] = _read_stamp(inputs[dotted]).get("id")
        elif dotted.startswith("data.") or path.is_file():
            function = inputs[dotted].rpartition(":")[2] if dotted.startswith("rewards.") else ""
            inputs[dotted] = f"{_digest(path)} {function}".strip()
    return inputs


def _digest(pattern: Path) -> str:
    digest = hashlib.sha256()
    for found in matching_files(str(pattern)):
        for path in filter(Path.is_file, [found, *sorted(found.rglob("*"))]):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
