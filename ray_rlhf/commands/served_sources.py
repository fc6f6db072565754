"""What `serve` and `chat` are given: runs, sweeps' trials and plain models, each under a name."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ray_rlhf.commands.model_source import names_config, open_source
from ray_rlhf.config.paths import expanded, split_step
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import is_uri, join_path, local_path
from ray_rlhf.store.best import BEST
from ray_rlhf.store.finished import RESULT_MARKERS, Run, find_run, is_in_run, is_run
from ray_rlhf.store.hub import is_hub_id
from ray_rlhf.sweeps.folder import RECORDS, SweepFolder

Source = Run | Config  # a config stands for a plain model


@contextmanager
def open_sources(given: list[str], overrides: list[str]) -> Iterator[dict[str, Source]]:
    """By the name that a request's `model` gives. One that is given twice is served once."""
    places = {_parts(own): own for name in given for own in _trials(name) or [name]}
    with ExitStack() as stack:
        sources = {}
        for name, place in zip(_names(list(places)), places.values(), strict=True):
            if names_config(place):
                raise InputError(f"{place} is a config; give its run's folder, or a model")
            source = sources[name] = stack.enter_context(open_source(place, overrides))
            if isinstance(source, Run) and source.config.classifies:
                raise InputError(f"{place} is a reward model, which scores text and writes none")
        yield sources


def _trials(name: str) -> list[str]:
    """If this is a sweep's folder, the folders of its trials that have a result."""
    folder = Path(local_path(expanded(name)))
    if not (folder / RECORDS).is_file():
        return []
    _, trials = SweepFolder(str(folder)).read()
    runs = [join_path(name, f"trials/{trial.name}") for trial in trials]
    if not (finished := list(filter(_has_result, runs))):
        raise InputError(f"no trial of the sweep in {name} has a result yet")
    return finished


def _has_result(name: str) -> bool:
    if not is_run(expanded(name)):
        return False
    result = find_run(name).result
    return (result / RESULT_MARKERS[result.name]).exists()


def _parts(name: str) -> tuple[str, ...]:
    """Of its whole path, where the last has any step. A hub id is one part."""
    name, step = split_step(name)
    if is_hub_id(name):
        parts = [name]
    elif is_uri(name):
        parts = list(filter(None, name.partition("?")[0].split("/")))
    else:
        path = Path(expanded(name)).resolve()
        if path.name == BEST and is_in_run(str(path)):
            path, step = path.parent, BEST
        parts = list(path.parts)
    return *parts[:-1], f"{parts[-1]}@{step}" if step else parts[-1]


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """Each folder's name, after as many of its parents as tell it from the others."""
    depths = [1] * len(paths)
    while True:
        names = [str(Path(*path[-depth:])) for path, depth in zip(paths, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]
