"""Rows from JSON Lines files, from a hub data set or from memory, each knowing where it is from."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_rlhf.config.paths import matching_files
from ray_rlhf.config.settings import DataSource
from ray_rlhf.errors import InputError, first_line

InMemory = Iterable[str | list[dict[str, Any]] | Mapping[str, Any]]


@dataclass(frozen=True)
class Row:
    origin: str  # for messages: "prompts.jsonl, line 3"
    values: dict[str, Any]


def read_rows(source: DataSource, splits: tuple[str, ...]) -> list[Row]:
    """`splits` are those to take from a data set, by preference, unless the source names one."""
    files = [path for path in matching_files(source.path) if path.is_file()]
    if files and (source.subset or source.data_dir or source.split):
        raise InputError(f"{source.path} names files, which have no subset, data_dir or split")
    if files:
        rows = [row for path in files for row in _json_lines(path)]
    else:
        rows = _data_set(source, splits)
    if not rows:
        raise InputError(f"{source.path} is empty")
    return rows


def given_rows(data: InMemory, name: str) -> list[Row]:
    """A string, or a list of messages, stands for a row with that `prompt`."""
    if isinstance(data, str | Mapping | Path):
        raise InputError(f"{name} should be a list of prompts or rows, not a {type(data).__name__}")
    rows = [
        Row(f"{name}, row {number}", dict(row) if isinstance(row, Mapping) else {"prompt": row})
        for number, row in enumerate(data, 1)
    ]
    if not rows:
        raise InputError(f"{name} is empty")
    return rows


def _json_lines(path: Path) -> Iterator[Row]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as JSON Lines in UTF-8") from None
    # As bytes, because a string would also split at a U+2028 inside a prompt.
    for number, line in enumerate(text.encode().splitlines(), 1):
        if not line.strip():
            continue
        origin, expected = f"{path}, line {number}", 'each line should be like {"prompt": "..."}'
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{origin}: not JSON ({error.msg}); {expected}") from None
        if not isinstance(values, dict):
            raise InputError(f"{origin}: not a JSON object; {expected}")
        yield Row(origin, values)


def _data_set(source: DataSource, splits: tuple[str, ...]) -> list[Row]:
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
    return [Row(f"{source.path}, {split} row {n}", row) for n, row in enumerate(table, 1)]
