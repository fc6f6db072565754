"""Reading the rows of one file. Cells keep the types that the file gave them."""

import csv
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from ray_rlhf.errors import InputError, first_line


@dataclass(frozen=True)
class Row:
    origin: str  # for messages: "prompts.jsonl, line 3"
    values: dict[str, Any]
    all_text: bool = False  # from a CSV file, where a list is written as text


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, lines_are_prompts: bool) -> Iterator[Row]:
    parser = PARSERS.get(file_type(path))
    if parser is None:
        raise InputError(f"{path} is of no known type; data files end in {', '.join(PARSERS)}")
    try:
        yield from (
            _prompt_lines(path) if parser is _document and lines_are_prompts else parser(path)
        )
    except UnicodeError:
        with _bytes(path) as file:
            lines = enumerate(file, 1)
            bad = (n for n, line in lines if line.decode(errors="ignore").encode() != line)
            raise InputError(f"{path}, line {next(bad, 1)}: not UTF-8; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _text(path: Path) -> IO[str]:
    file = _bytes(path)
    return TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def _json(path: Path) -> Iterator[Row]:
    """An object on each line, or one document that holds them all."""
    with _text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for index, (number, line) in enumerate(lines):
            if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
                rows = _parse_json(line + file.read(), path, number)
                for position, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
                    yield _json_row(f"{path}, row {position}", row)
            else:
                yield _json_row(f"{path}, line {number}", _parse_json(line.rstrip(), path, number))


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: not JSON ({getattr(error, 'msg', 'too large or too deep')}); "
            "expected an object on each line, or one list of objects"
        ) from None


def _json_row(origin: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise InputError(f'{origin}: not a JSON object; a row is like {{"prompt": "..."}}')
    return Row(origin, values)


def _table(path: Path) -> Iterator[Row]:
    """The header shows whether a comma, a semicolon or a tab separates the cells."""
    csv.field_size_limit(2**31 - 1)
    with _text(path) as file:
        header = next((line for line in file if line.strip()), "")
    choices = "\t,;" if file_type(path) == ".tsv" else ",;\t"
    delimiter = max(choices, key=lambda one: len(next(csv.reader([header], delimiter=one))))
    dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    if delimiter == "\t" and not _is_quoted(path, dialect):
        dialect["quoting"] = csv.QUOTE_NONE

    names: list[str] = []
    for origin, cells in _cells(path, dialect):
        if not names:
            names = [cell.strip() for cell in cells]
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                raise InputError(f"{origin}: two columns are named '{twice[0]}'")
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{origin}: {len(cells)} cells under a header of {len(names)}; a cell that "
                f"holds {delimiter!r} should be in double quotes"
            )
        else:
            yield Row(origin, {n: cell for n, cell in zip(names, cells, strict=False) if n}, True)


def _is_quoted(path: Path, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote cells between tabs, but most other programs do not."""
    widths = Counter(len(cells) for _, cells in _cells(path, dialect | {"quoting": csv.QUOTE_NONE}))
    try:
        rows = sum(1 for _ in _cells(path, dialect))
    except InputError:
        return False
    each_line_is_a_row = len(widths) == 1 and 1 not in widths
    return rows == widths.total() or not each_line_is_a_row


def _cells(path: Path, dialect: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    with _text(path) as file:
        parser, line = csv.reader(file, strict=True, **dialect), 1
        try:
            for cells in parser:
                hint = line == 1 and "".join(cells)[:5] in ("sep=", "sep=,", "sep=;")  # Excel's
                if any(cell.strip() for cell in cells) and not hint:
                    yield f"{path}, line {line}", cells
                line = parser.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a double quote is unclosed or misplaced ({error}); "
                'within a quoted cell, write it as ""'
            ) from None


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and other files do without it

    try:
        with _bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield Row(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _document(path: Path) -> Iterator[Row]:
    with _text(path) as file:
        yield Row(str(path), {"text": file.read()})


def _prompt_lines(path: Path) -> Iterator[Row]:
    with _text(path) as file:
        for number, line in enumerate(file, 1):
            yield Row(f"{path}, line {number}", {"prompt": line.removesuffix("\n")})


PARSERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _document,
    ".md": _document,
}
