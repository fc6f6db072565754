"""What `eval` and `generate` are given: a run, the settings of one, or a plain model."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ray_rlhf.config.base import with_values
from ray_rlhf.config.loading import ConfigSource, recipe_files
from ray_rlhf.config.paths import HUB_ID, expanded, resolve_output_dir, split_step
from ray_rlhf.config.settings import Config
from ray_rlhf.config.stages import load_one
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import local_path
from ray_rlhf.driver.checks import with_inputs_pinned
from ray_rlhf.driver.stored_steps import Step, open_step, with_steps_pinned
from ray_rlhf.store.best import BEST
from ray_rlhf.store.files import stored_settings
from ray_rlhf.store.finished import Run, is_in_run
from ray_rlhf.store.inheriting import with_template_date
from ray_rlhf.store.revision import stored_commits


@contextmanager
def open_source(
    source: ConfigSource, overrides: Iterable[str] = (), step: Step = None, stage: str | None = None
) -> Iterator[Run | Config]:
    """The run as of its step, or else settings whose model is to be used untrained."""
    is_model = not names_config(source) and _names_model(str(source))
    if stage is not None and not names_config(source):
        raise InputError("--stage needs a pipeline's config; a trained stage has its own folder")
    if not (is_model or names_config(source)):
        with open_step(str(source), overrides, step) as run:
            yield run
        return
    if step is not None:
        raise InputError("--step needs a run's folder; a config or a model is used untrained")
    if is_model:
        model = {"name": str(source)}
        source = {"model": model, "algorithm": {"name": "sft"}, "train": {"resume": False}}
    yield with_steps_pinned(load_one(source, overrides, stage))


def as_at_step_0(config: Config) -> Config:
    """The model as a run of these settings would start, but with no correction for quantising."""
    stored = stored_settings(resolve_output_dir(config.output_dir)) if config.train.resume else {}
    config = with_template_date(with_inputs_pinned(config, stored_commits(stored))[0], stored)
    return with_values(config, {"lora.init": "default"}) if config.corrects else config


def names_config(source: ConfigSource) -> bool:
    if not isinstance(source, str | os.PathLike):
        return True
    path = Path(expanded(str(source)))
    is_config = path.is_file() or path.suffix in (".yaml", ".yml") or source in recipe_files()
    return is_config and not path.is_dir()


def _names_model(name: str) -> bool:
    """`runs/typo` has the form of a hub id, but is taken as a run if there is a folder `runs`."""
    if HUB_ID.fullmatch(name) and not Path(name).exists():
        return not Path(name.partition("/")[0]).is_dir()
    if split_step(name)[1] or (Path(name).name == BEST and is_in_run(name)):
        return False
    return Path(local_path(expanded(name)), "config.json").is_file()
