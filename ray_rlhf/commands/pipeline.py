"""Running a pipeline's stages one after another. A finished stage is not run again."""

from dataclasses import replace

from ray_rlhf.commands.train import train_one
from ray_rlhf.config.algorithms import CustomSettings, DistillSettings
from ray_rlhf.config.base import with_values
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.paths import check_paths, split_step
from ray_rlhf.config.stages import Stage, in_stage
from ray_rlhf.config.to_specs import adapter_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.data.items import Item
from ray_rlhf.data.split import Split, split_rows, training_prompts
from ray_rlhf.driver.callbacks import check_callbacks
from ray_rlhf.driver.checks import check_rewards_given
from ray_rlhf.driver.opening import opened
from ray_rlhf.driver.stored_steps import with_steps_pinned
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.store.files import stored_settings
from ray_rlhf.store.finished import has_result, starting_model
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.revision import Commits, stored_commits, with_revisions


def train_stages(stages: list[Stage]) -> str:
    """Return the last stage's path or URI."""
    commits: Commits = {}
    due, say = _due_stages(stages, commits), Terminal().say
    for stage in stages:
        if stage.name not in due:
            say(f"Stage {stage.name} has finished already, in {stage.config.output_dir}")
            continue
        say(f"Stage {stage.name}")
        with in_stage(stage.name):
            train_one(due[stage.name].config, commits=commits, scope=_scope(stage))
    return stages[-1].config.output_dir


def _due_stages(stages: list[Stage], commits: Commits) -> dict[str, Stage]:
    """Check every stage first, so that a mistake in the last does not show only after hours."""
    due: dict[str, Stage] = {}
    new: list[tuple[Stage, Split]] = []
    for stage in stages:
        with in_stage(stage.name):
            config = with_steps_pinned(stage.config, stage.needs.values())
            check_rewards_given(config, config.data.holds_out)
            check_paths(config, skip=stage.needs.values())
            check_callbacks(config)
            RunFolder(config.output_dir).check(config)
            awaited = [due[name] for need in stage.needs if (name := split_step(need)[0]) in due]
            if not all(earlier.config.train.resume for earlier in awaited):
                config = with_values(config, {"train.resume": False})
            stage = replace(stage, config=config)
            stored = stored_settings(config.output_dir) if config.train.resume else {}
            if not stored:
                new.append((stage, split_rows(with_revisions(config, commits)[0])))
            elif not awaited:
                with opened(config, commits=commits, scope=_scope(stage)) as run:
                    if run.start.finished:
                        continue
            else:
                commits |= stored_commits(stored) | commits
                _refuse_if_outdated(stage, awaited)
            due[stage.name] = stage
    for stage, split in new:
        with in_stage(stage.name):
            pinned, _ = with_revisions(stage.config, commits)
            _check_model_and_rewards(replace(stage, config=pinned), split)
            if split.eval:
                for earlier in _started_from(stage, stages):
                    _check_not_trained_on(split.eval, earlier, commits)
    return due


def _started_from(stage: Stage, stages: list[Stage]) -> list[Stage]:
    """The stages whose training is in this one's first weights, directly or through others."""
    config = stage.config
    starts = config.model.name, config.model.adapter, config.lora and config.lora.init_from
    names = {split_step(need)[0] for need, folder in stage.needs.items() if folder in starts}
    parents = [earlier for earlier in stages if earlier.name in names]
    return parents + [earlier for parent in parents for earlier in _started_from(parent, stages)]


def _check_not_trained_on(held_out: list[Item], earlier: Stage, commits: Commits) -> None:
    config, _ = with_revisions(earlier.config, commits)
    prompts = training_prompts(config, split_rows(config))
    if seen := [item for item in held_out if item in prompts]:
        raise InputError(
            f"it starts from {earlier.name}, which trains on the prompts of {len(seen):,} of its "
            f"{len(held_out):,} held-out rows (the first is {seen[0].origin}). Give both stages "
            "the same data.eval, or hold out other prompts"
        )


def _refuse_if_outdated(stage: Stage, awaited: list[Stage]) -> None:
    """A stored step may stay as it is, so a stage that names one is checked when its turn comes."""
    changing = [earlier.name for earlier in awaited if earlier.name in stage.needs]
    if changing and has_result(stage.config) and stage.config.train.resume != "force":
        raise InputError(
            f"it has finished, and the stage {changing[0]} that it names will now change. Add "
            f"{_scope(stage)}train.resume=false to move it to previous/"
        )


def _scope(stage: Stage) -> str:
    return f"stages.{stage.name}."


def _check_model_and_rewards(stage: Stage, split: Split) -> None:
    """Skips any model, teacher or reward that an earlier stage has yet to train."""
    import_libraries()
    from ray_rlhf.algorithms.custom import custom_class
    from ray_rlhf.data.prompts import PromptEncoder
    from ray_rlhf.envs.schemas import describe
    from ray_rlhf.models.adapter_model import AdapterModel
    from ray_rlhf.models.loading.base import base_skeleton
    from ray_rlhf.planning.plan import encoder_of
    from ray_rlhf.planning.teacher import with_teacher_placed
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.rewards.scorer import check_rewards

    config, pending = stage.config, set(stage.needs.values())
    rewards = [reward for reward in config.rewards if getattr(reward, "name", None) not in pending]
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
            AdapterModel(base, adapter_spec(config), learning=False)
            if config.online:
                # These settings need no chat template, which an earlier stage may yet bring.
                plain = config.model_copy(update={"data": DataSettings(), "env": None})
                PromptEncoder(config, encoder_of(base, plain))
