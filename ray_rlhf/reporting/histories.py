"""Reading runs' settings, metrics and samples for a report. No lock is taken: they may be live."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.paths import expanded
from ray_rlhf.core.storage import Remote, is_uri
from ray_rlhf.reporting.history import History
from ray_rlhf.store import journal
from ray_rlhf.store.parts import download_whole


def read_histories(name: str, path: Path) -> list[History]:
    """The run in this folder, or a sweep's trials, or a pipeline's stages."""
    histories = []
    for run in _runs_in(path):
        config, records = load_config(run / "config.yaml"), journal.Journal(run)
        label = name if run == path else f"{name}/{run.name}"
        histories.append(
            History(label, config, records.each_step(), records.first_and_last_samples())
        )
    return histories


@contextmanager
def local_records(uri: str, *also: str) -> Iterator[Path]:
    """A local folder with the files that `read_histories` needs, and those named in `also`."""
    if not is_uri(uri):
        yield Path(expanded(uri)).resolve()
        return

    def is_wanted(name: str) -> bool:
        wanted = "config.yaml", *journal.FILES, *also
        return Path(name).name in wanted and "previous" not in Path(name).parts

    remote = Remote(uri)
    with TemporaryDirectory() as copy:
        with remote.errors_as_bad_input():
            download_whole(remote, is_wanted, Path(copy))
        yield Path(copy)


def _runs_in(path: Path) -> list[Path]:
    for pattern in ("", "trials/*/", "*/"):
        if found := sorted(path.glob(f"{pattern}{journal.FILES[0]}")):
            return [file.parent for file in found]
    return [path] if (path / "config.yaml").is_file() else []
