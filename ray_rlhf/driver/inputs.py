"""Making the record of a run's inputs, and checking a stored one against what is there now."""

from __future__ import annotations

import inspect
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray_rlhf.config import migrations, user_modules
from ray_rlhf.config.fields import has_mark
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.paths import strings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.user_code import import_callable
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.redaction import expand
from ray_rlhf.core.storage import is_uri, local_path
from ray_rlhf.data.items import Item
from ray_rlhf.data.split import Split
from ray_rlhf.store.bases import adapter_config, base_of_run, model_fingerprints
from ray_rlhf.store.finished import Run
from ray_rlhf.store.record import (
    CONTENT,
    Record,
    changes,
    effect_of,
    is_fingerprint,
    listed,
    recorded_name,
    recorded_settings,
)
from ray_rlhf.store.user_code import code_fingerprints, value_fingerprint

if TYPE_CHECKING:
    from ray_rlhf.data.tokenized import TokenizedData

# Fingerprints that were taken already, by the name and the value of the setting.
Taken = dict[tuple[str, str], Record]
_NEWER = ("revision", ".isolated")  # settings that say nothing of what a run of format 1 did
_PROGRAMS = (".py", ".js", ".mjs", ".ts", ".sh")


def fingerprints(config: Config, taken: Taken | None = None) -> Record:
    """Those of all the models, adapters and code that are not on the hub.

    With `taken`, each input is read only once, so that all of a sweep's trials know it alike.
    """
    taken = {} if taken is None else taken
    record: Record = {}
    for dotted, value, read in (*_models(config), *_code(config)):
        name = recorded_name(dotted, config)
        if (name, value) not in taken:
            taken[name, value] = read(name)
        record |= taken[name, value]
    return record


def data_fingerprints(data: TokenizedData, split: Split) -> Record:
    """The tokens and columns to train on, and the held-out rows."""
    record: Record = {"data.train": CONTENT + data.train.digest}
    if data.other_columns:
        record["data.train's columns"] = CONTENT + value_fingerprint(data.other_columns)
    return record | held_out_fingerprints(split.eval, split.held_out_hash)


def held_out_fingerprints(items: list[Item], of_fraction: str | None = None) -> Record:
    """`of_fraction` is that of all the rows which `data.eval_fraction` chose."""
    sets: dict[str, list[object]] = {}
    for item in items:
        name = f"data.eval_sets.{item.eval_set}" if item.eval_set else "data.eval"
        sets.setdefault(name, []).append((item.prompt, item.replies, item.reward, item.columns))
    found = {name: value_fingerprint(rows) for name, rows in sets.items()}
    found |= {"data.eval": of_fraction} if of_fraction else {}
    return {name: CONTENT + digest for name, digest in found.items()}


def check_models_unchanged(config: Config, record: Record) -> None:
    """Workers load their models afresh, so these must be as they were when the run began."""
    now: Record = {}
    for dotted, _, read in _models(config):
        now |= read(recorded_name(dotted, config))
    if found := changes({name: record.get(name) for name in now}, now, config):
        raise InputError(f"since the run began, {listed(found)}; restore that")


def check_inputs(run: Run, used: str, rows: Record | None = None) -> None:
    """Refuse to use a run if an input that `used` matches has changed, unless it was named anew.

    `rows` has the fingerprints of its held-out rows.
    """
    if run.config.train.resume == "force" or not (stored := base_of_run(run).record):
        return

    def counts(dotted: str) -> bool:
        return bool(re.match(used, dotted)) and not run.overrides(dotted)

    config, now = run.stored, {name: one for name, one in (rows or {}).items() if counts(name)}
    for dotted, _, read in (*_models(config), *_code(config)):
        if counts(dotted):
            now |= read(recorded_name(dotted, config))
    stored = up_to_date(stored, now, config, run.path)
    if found := [
        change for change in changes(stored, now, config) if change.name in stored.keys() & now
    ]:
        raise InputError(
            f"since the run in {run.uri} was trained, {listed(found)}. Undo that, or add "
            "train.resume=force to use what is there now"
        )


def up_to_date(stored: Record, now: Record, config: Config, folder: Path) -> Record:
    """The record of the run in `folder`, completed if an earlier release wrote it."""
    if not migrations.is_former(stored):
        return stored
    file = folder / "config.yaml"
    settings = recorded_settings(load_config(file)) if file.is_file() else now
    # Format 1 recorded all that affects training, but for these.
    in_config = {
        name: value
        for name, value in settings.items()
        if effect_of(name, config) < Effect.TRAINING or name in stored
    }
    unknown = [name for name in now if is_fingerprint(now[name]) or name.endswith(_NEWER)]
    folders = {
        recorded_name(dotted, config): Path(local_path(expand(value)))
        for dotted, value, _ in _models(config)
    }
    stored = migrations.weights(stored, now, folders)
    code = [name for name in unknown if effect_of(name, config) == Effect.CODE]
    if code and not migrations.has_same_code(stored, config, _former_code_files):
        stored = stored | dict.fromkeys(code, CONTENT)
    return migrations.completed(stored, in_config, {name: now[name] for name in unknown}, folder)


def _models(config: Config) -> Iterator[tuple[str, str, Any]]:
    """Each local or remote model's setting and its value, and a function that fingerprints it."""
    for dotted, section, key in strings(config.model_dump()):
        if has_mark(dotted, Mark.RUN, Mark.TEMPLATE):
            with suppress(InputError):  # a variable that is unset
                if is_uri(source := expand(section[key])) or Path(source).exists():
                    yield dotted, section[key], partial(_model_fingerprints, source)


def _model_fingerprints(source: str, name: str) -> Record:
    found = model_fingerprints(name, Path(local_path(source)))
    brings_base = name.startswith("rewards.") or name == "algorithm.teacher"
    base = adapter_config(source, None).get("base_model_name_or_path") if brings_base else None
    if base and Path(base).is_dir():
        found |= model_fingerprints(f"{name}'s base", Path(base))
    return found


def _code(config: Config) -> Iterator[tuple[str, str, Any]]:
    """The same for each piece of the user's code."""

    def read(path: str, given: object | None, name: str) -> Record:
        found = code_fingerprints(path, given)
        return {f"{name}'s {file}": CONTENT + digest for file, digest in found.items()}

    held: dict[str, Any] = {f"rewards.{n}.path": reward for n, reward in enumerate(config.rewards)}
    held |= {"algorithm.path": config.algorithm}
    in_env = config.env.in_memory if config.env else {}
    for dotted, section, key in strings(config.model_dump(exclude={"callbacks"})):
        if has_mark(dotted, Mark.CODE) and ":" in (path := section[key]):
            given = held[dotted].function if dotted in held else in_env.get(path)
            yield dotted, path, partial(read, path, given)
        elif has_mark(dotted, Mark.COMMAND):
            yield dotted, section[key], partial(_command_fingerprints, section[key])
    for number, callback in enumerate(config.callbacks):
        path = callback.path
        yield f"callbacks.{number}.path", path, partial(read, path, callback.function)


def _command_fingerprints(command: str, name: str) -> Record:
    """Of the programs that a command names."""
    found: dict[str, str] = {}
    with suppress(ValueError):
        for file in map(Path, shlex.split(command)):
            if file.suffix == ".py" and file.is_file():
                found |= code_fingerprints(f"{file.absolute()}:", None)
            elif file.suffix in _PROGRAMS and file.is_file():
                found[file.name] = fingerprint([file])
    return {f"{name}'s {file}": CONTENT + digest for file, digest in found.items()}


def _former_code_files(path: str) -> tuple[list[Path], list[Path]]:
    if not (source := expand(path).rpartition(":")[0]).endswith(".py"):
        module = inspect.getmodule(import_callable(path))
        return [Path(module.__file__)] if module and module.__file__ else [], []
    with suppress(FileNotFoundError):
        imported = [module.path for module in user_modules.current().read(source).values()]
        return imported, user_modules.sibling_modules(Path(source))
    return [], []
