"""`report`: runs, pipelines and sweeps as one page. It takes no lock, so they may be live."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.paths import expanded
from ray_rlhf.errors import InputError, first_line
from ray_rlhf.places import Remote, is_address, joined
from ray_rlhf.reporting.history import History
from ray_rlhf.reporting.page import page
from ray_rlhf.reporting.standings import Standings
from ray_rlhf.store import journal
from ray_rlhf.store.files import write_into, write_whole
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.output import REPORT, Output
from ray_rlhf.store.sweeps import RECORDS, SweepFolder

_READ = ("config.yaml", RECORDS, *journal.FILES)


def write_report(places: list[str], out: str | None) -> str:
    """Return where it is: in a single folder itself, and for several in the working directory."""
    if out and not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out should name an .html file, not {out}")
    content, home = _page_of(places), expanded(places[0])
    try:
        if out or places[1:]:
            write_whole(path := Path(expanded(out or REPORT)).absolute(), content)
            return str(path)
        write_into(home, REPORT, content)
    except OSError as error:
        raise InputError(f"cannot write the report: {first_line(error)}; give --out") from None
    return joined(home, REPORT)


def _page_of(places: list[str]) -> bytes:
    with ExitStack() as stack:
        paths = [_local(place, stack) for place in places]
        return _page(dict(zip(_names(places), paths, strict=True)))


def leave_report(folder: Output, say: Callable[[str], None]) -> None:
    """At the end of a run or a sweep, which no fault here may fail."""
    try:
        alone = isinstance(folder, RunFolder)  # a sweep in S3 has its trials only there
        folder.keep_report(_page({folder.name: folder.path}) if alone else _page_of([folder.place]))
    except Exception as error:
        say(f"The report could not be written: {first_line(error)}")


def _page(folders: dict[str, Path]) -> bytes:
    runs: list[History] = []
    sweeps: dict[str, Standings] = {}
    for name, path in folders.items():
        if (path / RECORDS).is_file():
            goal, trials = SweepFolder(str(path)).standing()
            sweeps[name] = Standings(goal, list(trials[0].values) if trials else [], trials)
        found = {f"{name}/{run.name}" if run != path else name: run for run in _runs_in(path)}
        if not found and name not in sweeps:
            raise InputError(f"there is no run, pipeline or sweep at {name}")
        runs += map(_history, found, found.values())
    return page(", ".join(folders), runs, sweeps)


def _runs_in(path: Path) -> Iterator[Path]:
    """The folder itself, a sweep's trials, or a pipeline's stages."""
    for pattern in ("", "trials/*/", "*/"):
        if marks := sorted(path.glob(f"{pattern}{journal.FILES[0]}")):
            return (mark.parent for mark in marks)
    return iter([path] * (path / "config.yaml").is_file())


def _history(name: str, path: Path) -> History:
    kept = journal.Journal(path)
    return History(name, load_config(path / "config.yaml"), kept.steps(), kept.ends())


def _names(places: list[str]) -> list[str]:
    """As short as tells them apart."""
    whole = [
        p.partition("?")[0] if is_address(p) else os.path.realpath(expanded(p)) for p in places
    ]
    last = [Path(place).name for place in whole]
    return last if len(set(last)) == len(set(whole)) else whole


def _local(place: str, stack: ExitStack) -> Path:
    if not is_address(place):
        return Path(expanded(place)).resolve()
    remote, copy = Remote(place), Path(stack.enter_context(TemporaryDirectory()))
    with remote.opening():
        for name in remote.entries(recursive=True):
            if Path(name).name in _READ and "previous" not in Path(name).parts:
                remote.download(name, copy)
    return copy
