"""A stored step of a run, as a folder that opens like a run that finished at that step."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray_rlhf.config.fields import (
    has_mark,
)
from ray_rlhf.config.loading import load_config, read_raw
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.paths import split_step, strings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.storage import Remote, is_needed, is_uri, join_path, local_path, parent
from ray_rlhf.store.bases import check_base
from ray_rlhf.store.best import BEST, read_best
from ray_rlhf.store.checkpoints import MANIFEST, Checkpoints
from ray_rlhf.store.files import write_into
from ray_rlhf.store.finished import (
    RESULT_MARKERS,
    STEP_RECORD,
    Run,
    find_run,
    is_in_run,
    open_run,
)
from ray_rlhf.store.journal import Journal
from ray_rlhf.store.output import REPORT
from ray_rlhf.store.parts import download_whole

Step = int | str | None  # a number, "best", or None for the result


@contextmanager
def open_step(name: str, overrides: Iterable[str] = (), step: Step = None) -> Iterator[Run]:
    """The run as of that step, which may also follow its name, as in `runs/demo@best`."""
    name, named = _run_and_step(name)
    if named and step is not None:
        raise InputError(f"give a step either as {name}@{named} or as --step, and not both")
    if (step := named or step) is None:
        yield open_run(name, overrides)
        return
    overrides = list(overrides)
    run = find_run(name, [override for override in overrides if override.startswith("model.name=")])
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        _write_step(run, str(step), Path(folder))
        yield open_run(folder, overrides)


def with_steps_pinned(config: Config, skip: Collection[str] = ()) -> Config:
    return load_config(raw) if pin_steps(raw := read_raw(config), skip) else config


def pin_steps(raw: Raw, skip: Collection[str] = ()) -> bool:
    """Where a setting names a run's step, put a lasting copy. Returns true if any did."""
    named = [
        (dotted, owner, key)
        for dotted, owner, key in strings(raw)
        if has_mark(dotted, Mark.RUN) and owner[key] not in skip and _run_and_step(owner[key])[1]
    ]
    for dotted, owner, key in named:
        try:
            owner[key] = _pinned(*_run_and_step(owner[key]))
        except InputError as error:
            raise InputError(f"{dotted}: {error}") from None
    return bool(named)


def _run_and_step(name: str) -> tuple[str, str | None]:
    """A run's best/ stands for that step, which then comes with the run's settings."""
    if join_path(parent(name), BEST) == name.rstrip("/") and is_in_run(name):
        return parent(name), BEST
    return split_step(name)


def _pinned(name: str, step: Any) -> str:
    """A copy in the run's steps/, since the run may yet replace its best or delete a checkpoint."""
    run = find_run(name)
    with TemporaryDirectory(prefix="ray-rlhf-") as scratch:
        number = _write_step(run, step, folder := Path(scratch))
        digest = fingerprint(sorted(folder.glob("*/*.safetensors")))
        uri = join_path(run.uri, f"steps/{number}-{digest[:8]}")
        if not Path(local_path(uri), "config.yaml").exists():
            _copy(folder, uri)
    return uri


def _copy(folder: Path, uri: str) -> None:
    """config.yaml goes last, and marks the copy as complete."""
    files = filter(Path.is_file, folder.rglob("*"))
    try:
        for path in sorted(files, key=lambda path: path.name == "config.yaml"):
            name = path.relative_to(folder)
            if is_uri(uri):
                Remote(uri).upload(str(name), folder)
            else:
                (uri / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, uri / name)
    except OSError as error:
        raise InputError(f"cannot write to {uri}: {first_line(error)}") from None


def _write_step(run: Run, step: str, folder: Path) -> int:
    """Fill the folder, and return the step's number. The run may be live."""
    try:
        return _copy_step(run, step, folder)
    except (FileNotFoundError, shutil.Error):
        raise InputError(
            f"the run in {run.uri} replaced its step '{step}' while that was being read; try "
            "again, or raise train.keep_checkpoints"
        ) from None


def _copy_step(run: Run, step: str, folder: Path) -> int:
    best_folder, result = Path(local_path(join_path(run.uri, BEST))), folder / run.result.name
    best, saved = read_best(best_folder), _checkpoints(run)
    finished = (run.result / RESULT_MARKERS[result.name]).exists()
    last = Journal(run.path).last_step if finished else None
    number = int(step) if step.isdecimal() else best.step if best and step == BEST else -1
    if number == last:
        shutil.copytree(run.result, result)
    elif best and number == best.step:
        shutil.copytree(best_folder, result)
        if read_best(best_folder) != best:
            raise InputError(f"the run in {run.uri} has just found a better step; try again")
    elif number in saved:
        _write_checkpoint(run, saved[number], result)
    else:
        names = {at: str(at) for at in (*saved, last) if at is not None}
        names |= {best.step: f"{best.step} (best)"} if best else {}
        listed = ", ".join(names[at] for at in sorted(names)) or "none"
        raise InputError(
            f"the run in {run.uri} has no step '{step}'; its stored steps are: {listed}"
        )
    for path in filter(Path.is_file, run.path.iterdir()):
        if is_needed(path.name) and path.name != REPORT:
            shutil.copyfile(path, folder / path.name)
    if is_uri(run.location):
        with (remote := Remote(run.location)).errors_as_bad_input():
            download_whole(remote, lambda name: name == Journal(folder).metrics.name, folder)
    Journal(folder).cut_after(number)
    write_into(str(folder), STEP_RECORD, json.dumps({"run": run.uri, "step": number}).encode())
    return number


def _checkpoints(run: Run) -> dict[int, str]:
    """The names of the complete checkpoints, by step."""
    names: Iterable[str | Path] = run.path.glob("checkpoints/*/*")
    if is_uri(run.uri):
        with (remote := Remote(run.uri)).errors_as_bad_input():
            names = remote.entries("checkpoints", recursive=True)
    folders = [path.parent.name for path in map(Path, names) if path.name == MANIFEST]
    return {
        int(folder.removeprefix("step-")): folder
        for folder in folders
        if folder.startswith("step-")
    }


def _hold(path: Path, copy: Path) -> None:
    """Make a copy that outlasts the file, as a hard link where that is possible."""
    try:
        copy.hardlink_to(path)
    except OSError:
        shutil.copy(path, copy)


def _write_checkpoint(run: Run, name: str, result: Path) -> None:
    import_libraries()
    from ray_rlhf.driver.checkpoint_result import write_result

    check_base(run)
    with TemporaryDirectory(prefix="ray-rlhf-") as only:
        Path(only, name).mkdir()
        for path in Path(local_path(join_path(run.uri, f"checkpoints/{name}"))).iterdir():
            _hold(path, Path(only, name, path.name))
        checkpoint, faults = Checkpoints(Path(only)).latest()
        if not checkpoint:
            raise InputError(f"in {run.uri}, {faults[0] if faults else f'{name} is gone'}")
        result.mkdir()
        write_result(run, checkpoint.snapshot, result)
