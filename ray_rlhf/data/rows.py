"""A source's rows: from files, a folder, a hub data set or memory. They can be read repeatedly."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_rlhf.config.data import DataSource
from ray_rlhf.config.paths import matching_files
from ray_rlhf.data.files import READERS, Row, file_type, read_file
from ray_rlhf.errors import InputError, first_line

InMemory = Iterable[str | list[dict[str, Any]] | Mapping[str, Any]]

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(r"(^|/)(\.|(readme|licen[cs]e|dataset_infos?)\.)", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    name: str
    read: Callable[[], Iterable[Row]]

    def __iter__(self) -> Iterator[Row]:
        """Those that are not blank, of which there must be one."""
        empty = True
        for row in self.read():
            if not all(map(_is_blank, row.values.values())):
                empty = False
                yield row
        if empty:
            raise InputError(f"{self.name} is empty: it has no rows")


def read_rows(source: DataSource, splits: tuple[str, ...], lines_are_prompts: bool = True) -> Rows:
    """`splits` are those to take from a data set, by preference, unless the source names one."""
    folder, card = Path(source.path), Path(source.path, "README.md")
    files = [path for path in matching_files(source.path) if path.is_file()]
    if files and (source.subset or source.data_dir or source.split):
        raise InputError(f"{source.path} names files, which have no subset, data_dir or split")
    if folder.is_dir() and not (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        files = _folder_files(folder / (source.data_dir or source.subset or ""), source, splits)
    if not files:
        return _data_set(source, splits)
    return Rows(source.path, lambda: (r for f in files for r in read_file(f, lines_are_prompts)))


def given_rows(data: InMemory, name: str) -> Rows:
    """A string, or a list of messages, stands for a row with that `prompt`."""
    if isinstance(data, str | Mapping | Path):
        raise InputError(f"{name} should be a list of prompts or rows, not a {type(data).__name__}")
    rows = [
        Row(f"{name}, row {number}", dict(row) if isinstance(row, Mapping) else {"prompt": row})
        for number, row in enumerate(data, 1)
    ]
    return Rows(name, lambda: rows)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _folder_files(folder: Path, source: DataSource, splits: tuple[str, ...]) -> list[Path]:
    """Every data file; or, where some have `train` in their path, those of one split."""
    files = {
        path: name
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and file_type(path) in READERS
        and not _NOT_DATA.search(name := path.relative_to(folder).as_posix())
    }

    def named(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        return [path for path, name in files.items() if word.search(name)]

    if not files:
        raise InputError(f"{folder} holds no data file; those end in {', '.join(READERS)}")
    if not source.split and not named("train"):
        return list(files)
    if found := next(filter(None, map(named, [source.split] if source.split else splits)), None):
        return found
    raise InputError(f"{folder} has no file with '{source.split or splits[0]}' in its name")


def _data_set(source: DataSource, splits: tuple[str, ...]) -> Rows:
    import datasets  # slow to import, and files do without it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a usage report to a third host
    datasets.disable_progress_bars()
    try:
        table = datasets.load_dataset(
            source.path, source.subset, data_dir=source.data_dir, split=source.split
        )
    except (OSError, ValueError, StopIteration, datasets.exceptions.DatasetsError) as error:
        where = "" if Path(source.path).exists() else " (no such file, so taken as a hub id)"
        cause = first_line(error.__cause__ or error)
        raise InputError(f"cannot load the data {source.path}{where}: {cause}") from None
    split = source.split
    if not split:
        usable = list(table) if len(table) == 1 else [name for name in splits if name in table]
        if not usable:
            raise InputError(
                f"{source.path} has the splits {', '.join(table)}; name one as `split`"
            )
        split, table = usable[0], table[usable[0]]
    where = f"{source.path}, {split} row"
    return Rows(source.path, lambda: (Row(f"{where} {n}", r) for n, r in enumerate(table, 1)))
