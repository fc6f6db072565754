"""A source's rows: from files, a folder, a hub data set or memory. They can be read repeatedly."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ray_rlhf.config.data import DataSource
from ray_rlhf.config.paths import matching_files
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import NESTING, check_structure
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.files import PARSERS, SourceRow, file_type, read_file

InMemory = Iterable[str | list[dict[str, Any]] | Mapping[str, Any]]  # or a pandas DataFrame

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(r"(^|/)(\.|(readme|licen[cs]e|dataset_infos?)\.)", re.IGNORECASE)
_NOTES = re.compile(r"requirements.*\.txt|(notes|changelog|todo)\.md", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    name: str
    read: Callable[[], Iterable[SourceRow]]
    skipped: Sequence[str] = ()  # a folder's notes, and its files of other splits

    def __iter__(self) -> Iterator[SourceRow]:
        """The rows that are not blank. Raises if there are none."""
        empty = True
        for row in self.read():
            if not is_blank_row(row):
                empty = False
                check_structure(row.values, f"{row.origin}: the row")
                yield row
        if empty:
            raise InputError(f"{self.name} is empty: it has no rows")


def read_rows(
    source: DataSource,
    splits: tuple[str, ...],
    lines_are_prompts: bool = True,
    columns: Collection[str] = (),
) -> Rows:
    """`splits` are those to take from a data set, by preference, unless the source names one."""
    folder, readme = Path(source.path), Path(source.path, "README.md")
    files = [path for path in matching_files(source.path) if path.is_file()]
    if files and (source.subset or source.data_dir or source.split):
        raise InputError(f"{source.path} names files, which have no subset, data_dir or split")
    names: dict[Path, str] = {}
    described = readme.is_file() and b"\nconfigs:" in readme.read_bytes()
    if folder.is_dir() and not (described or _is_saved(folder)):
        names = _data_files(folder / (source.data_dir or source.subset or ""))
        files = _of_split(_without_notes(names), source, splits)
    if not files:
        return _data_set(source, splits)

    def read() -> Iterator[SourceRow]:
        for path in files:
            parent = path.parent
            for row in read_file(path, lines_are_prompts, columns):
                yield SourceRow(row.origin, row.values, row.columnar, parent)

    return Rows(source.path, read, skipped=[names[path] for path in sorted(names.keys() - files)])


def given_rows(data: InMemory, name: str) -> Rows:
    """A string, or a list of messages, stands for a row with that `prompt`."""
    if isinstance(data, str | Mapping | Path):
        raise InputError(f"{name} should be a list of prompts or rows, not a {type(data).__name__}")
    columnar = hasattr(data, "features")  # a `datasets.Dataset`
    if hasattr(data, "num_rows") and (table := _with_images_undecoded(data)) is not data:
        return _table_rows(table, name, f"{name}, row")
    if is_data_frame(data):
        data, columnar = _frame_rows(data, name), True
    values = (dict(row) if isinstance(row, Mapping) else {"prompt": row} for row in data)
    rows = [
        SourceRow(f"{name}, row {number}", row, columnar) for number, row in enumerate(values, 1)
    ]
    return Rows(name, lambda: rows)


def listed_rows(data: InMemory, name: str) -> list[Any]:
    """At least one row, as a list."""
    if isinstance(data, str | Mapping | Path) or not isinstance(data, Iterable):
        raise InputError(f"{name} should be a list, not a {type(data).__name__}")
    if not (rows := _frame_rows(data, name) if is_data_frame(data) else list(data)):
        raise InputError(f"there are no {name}")
    return rows


def is_data_frame(data: object) -> bool:
    """Iterating over a pandas DataFrame gives the names of its columns, and not its rows."""
    return hasattr(data, "itertuples")


def _frame_rows(frame: Any, name: str) -> list[dict[str, Any]]:
    """A missing cell is None, as in a file."""
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"{name}: two columns are named '{twice[0]}'")
    return _with_lists(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _with_lists(value: Any, depth: int = 0) -> Any:
    """pandas reads Parquet's lists as NumPy arrays, at any depth."""
    if depth > NESTING.most:  # the row will be refused
        return value
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _with_lists(part, depth + 1) for key, part in value.items()}
    return [_with_lists(part, depth + 1) for part in value] if isinstance(value, list) else value


def is_blank_row(row: SourceRow) -> bool:
    return all(map(_is_blank, row.values.values()))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _data_files(folder: Path) -> dict[Path, str]:
    names = {
        path: name
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and file_type(path) in PARSERS
        and not _NOT_DATA.search(name := path.relative_to(folder).as_posix())
    }
    if not names:
        raise InputError(f"{folder} holds no data file; those end in {', '.join(PARSERS)}")
    return names


def _without_notes(names: dict[Path, str]) -> dict[Path, str]:
    """Text files count as data only in a folder that has no table or JSON file."""
    tables = {path: name for path, name in names.items() if file_type(path) not in (".txt", ".md")}
    texts = {path: name for path, name in names.items() if not _NOTES.fullmatch(path.name)}
    return tables or texts or names


def _of_split(names: dict[Path, str], source: DataSource, splits: tuple[str, ...]) -> list[Path]:
    """The files named after the split, or else those that are not named after another split."""

    def named(*words: str) -> list[Path]:
        pattern = rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])"
        return [path for path, name in names.items() if re.search(pattern, name, re.IGNORECASE)]

    if found := next(filter(None, map(named, [source.split] if source.split else splits)), None):
        return found
    if source.split or named("train"):
        missing = source.split or splits[0]
        raise InputError(f"{source.path} has no file with '{missing}' in its name")
    return sorted(names.keys() - named(*EVAL_SPLITS)) or list(names)


@waiting("Loading the data set")
def _data_set(source: DataSource, splits: tuple[str, ...]) -> Rows:
    import datasets  # slow to import, and files do without it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a usage report to a third host
    datasets.disable_progress_bars()
    folder = Path(source.path)
    try:
        if _is_saved(folder):
            table = _saved_data_set(source)
        else:
            table = datasets.load_dataset(
                source.path,
                source.subset,
                data_dir=source.data_dir,
                split=source.split,
                revision=source.revision,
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
    where, local = f"{source.path}, {split} row", folder if folder.is_dir() else None
    return _table_rows(_with_images_undecoded(table), source.path, where, local)


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    is_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return is_split or (folder / "dataset_dict.json").is_file()


def _saved_data_set(source: DataSource) -> Any:
    """Like `load_dataset`, it gives the split that the source names, or else all of them."""
    import datasets

    found = datasets.load_from_disk(source.path)
    splits = found if isinstance(found, dict) else {source.split or "train": found}
    if source.subset or source.data_dir:
        raise ValueError("a saved data set has no subset or data_dir")
    if source.split and source.split not in splits:
        raise ValueError(f"its splits are {', '.join(splits)}")
    return splits[source.split] if source.split else splits


def _table_rows(table: Any, name: str, where: str, folder: Path | None = None) -> Rows:
    return Rows(
        name, lambda: (SourceRow(f"{where} {n}", r, True, folder) for n, r in enumerate(table, 1))
    )


def _with_images_undecoded(table: Any) -> Any:
    """A view of a `datasets.Dataset` that gives its images' files. Decoding would fetch URLs."""
    import datasets

    def images_in(feature: Any) -> list[Any]:
        if isinstance(feature, datasets.Image):
            return [feature]
        parts = feature.values() if isinstance(feature, dict) else feature
        if not isinstance(feature, dict | list):
            parts = [feature.feature] if hasattr(feature, "feature") else []
        return [image for part in parts for image in images_in(part)]

    if not images_in(getattr(table, "features", None)) or table.format["type"] == "custom":
        return table
    view = table.with_format(None)  # which has its own copy of the features
    for feature in images_in(view.info.features):
        feature.decode = False
    return view
