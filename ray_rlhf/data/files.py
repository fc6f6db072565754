"""Reading the rows of one file. Cells keep the types that the file gave them."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ray_rlhf.errors import InputError, first_line

_WRAPPERS = ("data", "rows", "examples", "instances", "items", "records", "prompts", "train")
_OF_A_ROW = {"prompt", "question", "instruction", "messages", "conversations", "chosen", "text"}
_TITLE_LINES = 10


@dataclass(frozen=True)
class Row:
    origin: str  # for messages: "prompts.jsonl, line 3"
    values: dict[str, Any]
    columnar: bool = False  # from Parquet or Arrow, where a missing key reads as null


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, lines_are_prompts: bool, names: Collection[str] = ()) -> Iterator[Row]:
    """`names` are columns that the data may have, by which a header is told from a title."""
    parser = PARSERS.get(file_type(path))
    if parser is None:
        raise InputError(f"{path} is of no known type; data files end in {', '.join(PARSERS)}")
    try:
        if parser is _json:
            yield from _json(path, "prompt" if lines_are_prompts else "text")
        elif parser is _table:
            yield from _table(path, names)
        else:
            by_line = parser is _document and lines_are_prompts
            yield from _prompt_lines(path) if by_line else parser(path)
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


def _json(path: Path, column: str) -> Iterator[Row]:
    """A row on each line, or one document that holds them all. A bare string fills `column`."""
    with _text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        texts = (
            (number, line + file.read() if index == 0 and _starts_document(line) else line.rstrip())
            for index, (number, line) in enumerate(lines)
        )
        values = ((number, _parse_json(text, path, number)) for number, text in texts)
        first = list(islice(values, 2))
        if len(first) == 1 and isinstance(rows := _unwrapped(first[0][1]), list):
            for position, row in enumerate(rows, 1):
                yield _json_row(f"{path}, row {position}", row, column)
        else:
            for number, value in chain(first, values):
                yield _json_row(f"{path}, line {number}", value, column)


def _unwrapped(document: Any) -> Any:
    """The list of rows that a file's sole value holds under a key such as `data`, if it does."""
    if not isinstance(document, dict) or document.keys() & _OF_A_ROW:
        return document
    lists = (document[key] for key in _WRAPPERS if isinstance(document.get(key), list))
    return next(lists, document)


def _starts_document(line: str) -> bool:
    return line.lstrip().startswith("[") or line.rstrip().endswith(("{", "["))


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: not JSON ({getattr(error, 'msg', 'too large or too deep')}); "
            "expected an object on each line, or one list of objects"
        ) from None


def _json_row(origin: str, values: Any, column: str) -> Row:
    if isinstance(values, str):
        return Row(origin, {column: values})
    if not isinstance(values, dict):
        raise InputError(f'{origin}: not a JSON object; a row is like {{"prompt": "..."}}')
    return Row(origin, values)


def _table(path: Path, known: Collection[str]) -> Iterator[Row]:
    """The header shows whether a comma, a semicolon or a tab separates the cells."""
    csv.field_size_limit(2**31 - 1)
    title_lines, header = _find_header(path, known)
    choices = "\t,;" if file_type(path) == ".tsv" else ",;\t"
    delimiter = max(choices, key=lambda one: len(next(csv.reader([header], delimiter=one))))
    dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    if delimiter == "\t" and not _is_quoted(path, dialect, title_lines):
        dialect["quoting"] = csv.QUOTE_NONE

    names: list[str] = []
    for origin, cells in _cells(path, dialect, title_lines):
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
            yield Row(origin, {n: cell for n, cell in zip(names, cells, strict=False) if n})


def _find_header(path: Path, known: Collection[str]) -> tuple[int, str]:
    """How many lines to skip, and the header. A title is a line of one cell above known columns."""
    with _text(path) as file:
        lines = [(number, one) for number, one in enumerate(islice(file, _TITLE_LINES))]
    lines = [(number, line) for number, line in lines if line.strip(' ,;\t"\r\n')]
    for number, line in lines:
        cells = [cell.strip(' "\r\n').lower() for cell in re.split("[,;\t]", line)]
        if any(cell in known for cell in cells):
            return number, line
        if len(next(csv.reader([line.rstrip(" ,;\t\r\n")]))) > 1 and " " not in line:
            break  # a header of unknown columns
    with _text(path) as file:
        return 0, next((line for line in file if line.strip()), "")


def _is_quoted(path: Path, dialect: dict[str, Any], skipped: int) -> bool:
    """Spreadsheets quote cells between tabs, but most other programs do not."""
    unquoted = _cells(path, dialect | {"quoting": csv.QUOTE_NONE}, skipped)
    widths = Counter(len(cells) for _, cells in unquoted)
    try:
        rows = sum(1 for _ in _cells(path, dialect, skipped))
    except InputError:
        return False
    each_line_is_a_row = len(widths) == 1 and 1 not in widths
    return rows == widths.total() or not each_line_is_a_row


def _cells(path: Path, dialect: dict[str, Any], skipped: int) -> Iterator[tuple[str, list[str]]]:
    with _text(path) as file:
        parser = csv.reader(islice(file, skipped, None), strict=True, **dialect)
        line = skipped + 1
        try:
            for cells in parser:
                hint = line == 1 and "".join(cells)[:5] in ("sep=", "sep=,", "sep=;")  # Excel's
                if any(cell.strip() for cell in cells) and not hint:
                    yield f"{path}, line {line}", cells
                line = skipped + parser.line_num + 1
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
                yield Row(f"{path}, row {number}", row, columnar=True)
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _document(path: Path) -> Iterator[Row]:
    with _text(path) as file:
        yield Row(str(path), {"text": file.read()})


def _prompt_lines(path: Path) -> Iterator[Row]:
    with _text(path) as file:
        for number, line in enumerate(file, 1):
            yield Row(f"{path}, line {number}", {"prompt": line.removesuffix("\n")})


PARSERS: dict[str, Callable[..., Iterator[Row]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _document,
    ".md": _document,
}
