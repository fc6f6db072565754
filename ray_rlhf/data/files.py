"""Reading the rows of one file. Cells keep the types that the file gave them."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import DOCUMENT_SIZE, ROW_SIZE, VALUES, OverLimit
from ray_rlhf.data.json_stream import JsonStream, NotJson
from ray_rlhf.text.literals import parse_json

_WRAPPERS = ("data", "rows", "examples", "instances", "items", "records", "prompts", "train")
_OF_A_ROW = {"prompt", "question", "instruction", "messages", "conversations", "chosen", "text"}
_WRAPPER_KEYS = 1000  # an object with more keys is no wrapper
_TITLE_LINES = 10


@dataclass(frozen=True)
class SourceRow:
    origin: str  # for messages: "prompts.jsonl, line 3"
    values: dict[str, Any]
    columnar: bool = False  # from Parquet or Arrow, where a missing key reads as null
    folder: Path | None = None  # what its images' paths are relative to


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path, lines_are_prompts: bool, names: Collection[str] = ()
) -> Iterator[SourceRow]:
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
            lines = enumerate(iter(partial(file.readline, ROW_SIZE.most), b""), 1)
            bad = (n for n, line in lines if line.decode(errors="ignore").encode() != line)
            raise InputError(f"{path}, line {next(bad, 1)}: not UTF-8; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _text(path: Path) -> IO[str]:
    file = _bytes(path)
    return TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that is too long is refused before it is all in memory."""
    with _text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, ROW_SIZE.most + 1), ""), 1):
            if len(line) > ROW_SIZE.most:
                raise ROW_SIZE.error(f"{path}, line {number}: the row")
            yield number, line


def _json(path: Path, column: str) -> Iterator[SourceRow]:
    """A row on each line, or one document that holds them all. A bare string fills `column`."""
    with _text(path) as file:
        stream = JsonStream(file, path)
        if stream.peek() == "[":
            yield from _numbered(stream.items(), path, column)
            stream.finish()
            return
        line = stream.line
        try:
            first = stream.value()
        except OverLimit as error:
            del stream  # it and the traceback hold the text, which is about to be read again
            yield from _numbered(_wrapped_rows(path, error.with_traceback(None)), path, column)
            return
        except NotJson:
            opening = next((text for _, text in _lines(path) if text.strip()), "")
            if opening.rstrip().endswith(("{", "[")):  # a document, and not a faulty first row
                raise
        else:
            if not stream.peek():
                if key := _wrapper(first):
                    yield from _numbered(first[key], path, column)
                else:
                    yield _json_row(f"{path}, line {line}", first, column)
                return
    yield from _json_lines(path, column)


def _json_lines(path: Path, column: str) -> Iterator[SourceRow]:
    name = str(path)
    for number, line in _lines(path):
        if text := line.rstrip():
            origin = f"{name}, line {number}"
            try:
                values = parse_json(text, f"{origin}: the row")
            except ValueError as error:
                raise NotJson(path, number, error) from None
            yield _json_row(origin, values, column)


def _wrapper(document: Any) -> str | None:
    """The key, such as `data`, under which a file's sole value holds the rows, if it does."""
    if not isinstance(document, dict) or document.keys() & _OF_A_ROW:
        return None
    return next((key for key in _WRAPPERS if isinstance(document.get(key), list)), None)


def _wrapped_rows(path: Path, as_one_row: OverLimit) -> Iterator[Any]:
    """The rows under a wrapper that is too large to parse at once. Any other value is refused."""
    outline: dict[str, Any] = {}
    with _text(path) as file:
        stream, read = JsonStream(file, path), None
        for number, key in enumerate(stream.keys() if stream.peek() == "{" else ()):
            if key in _OF_A_ROW or number > _WRAPPER_KEYS:
                raise as_one_row
            if key not in _WRAPPERS or stream.peek() != "[":
                stream.value()
                continue
            outline[key], read = [], read or key
            yield from (row for row in stream.items() if key == read)
        if not read or read != _wrapper(outline) or stream.peek():
            raise as_one_row


def _numbered(rows: Iterable[Any], path: Path, column: str) -> Iterator[SourceRow]:
    return (_json_row(f"{path}, row {n}", row, column) for n, row in enumerate(rows, 1))


def _json_row(origin: str, values: Any, column: str) -> SourceRow:
    if isinstance(values, str):
        return SourceRow(origin, {column: values})
    if not isinstance(values, dict):
        raise InputError(f'{origin}: not a JSON object; a row is like {{"prompt": "..."}}')
    return SourceRow(origin, values)


def _table(path: Path, known: Collection[str]) -> Iterator[SourceRow]:
    """The header shows whether a comma, a semicolon or a tab separates the cells."""
    csv.field_size_limit(2**31 - 1)
    title_lines, header = _find_header(path, known)
    choices = "\t,;" if file_type(path) == ".tsv" else ",;\t"
    delimiter = max(choices, key=lambda choice: len(next(csv.reader([header], delimiter=choice))))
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
            yield SourceRow(origin, {n: cell for n, cell in zip(names, cells, strict=False) if n})


def _find_header(path: Path, known: Collection[str]) -> tuple[int, str]:
    """How many lines to skip, and the header. A title is a line of one cell above known columns."""
    for number, line in enumerate(islice(_TableLines(path), _TITLE_LINES)):
        if not line.strip(' ,;\t"\r\n'):
            continue
        cells = [cell.strip(' "\r\n').lower() for cell in re.split("[,;\t]", line)]
        if any(cell in known for cell in cells):
            return number, line
        if len(next(csv.reader([line.rstrip(" ,;\t\r\n")]))) > 1 and " " not in line:
            break  # a header of unknown columns
    return 0, next((line for line in _TableLines(path) if line.strip()), "")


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
    lines = _TableLines(path)
    parser = csv.reader(islice(lines, skipped, None), strict=True, **dialect)
    name, line = str(path), skipped + 1
    try:
        for cells in parser:
            hint = line == 1 and "".join(cells)[:5] in ("sep=", "sep=,", "sep=;")  # Excel's
            if any(map(str.strip, cells)) and not hint:
                yield f"{name}, line {line}", cells
            line = skipped + parser.line_num + 1
            lines.start_row(line)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a double quote is unclosed or misplaced ({error}); "
            'within a quoted cell, write it as ""'
        ) from None


class _TableLines:
    """A table's lines. A row may span several, so those since `start_row` are limited together."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start_row(1)

    def start_row(self, line: int) -> None:
        self.first, self.size, self.cells = line, 0, 0

    def __iter__(self) -> Iterator[str]:
        for number, line in _lines(self.path):
            self.size += len(line)
            if self.size > VALUES.most:  # an ordinary row is spared the counting
                self.cells += max(map(line.count, ",;\t"))
                what = f"{self.path}, line {self.first}: the row"
                VALUES.check(max(self.cells, number - self.first), what)
                if self.size > ROW_SIZE.most:
                    raise ROW_SIZE.error(what, "perhaps a double quote is unclosed")
            yield line


def _parquet(path: Path) -> Iterator[SourceRow]:
    from ray_rlhf.data.parquet import read_parquet  # pyarrow is slow to import

    with _bytes(path) as file:
        for number, row in enumerate(read_parquet(file, path), 1):
            yield SourceRow(f"{path}, row {number}", row, columnar=True)


def _document(path: Path) -> Iterator[SourceRow]:
    with _bytes(path) as file:
        content = file.read(DOCUMENT_SIZE.most + 1)
    if len(content) > DOCUMENT_SIZE.most:
        raise DOCUMENT_SIZE.error(path, "split it into several files")
    text = TextIOWrapper(BytesIO(content), json.detect_encoding(content)).read()
    del content
    yield SourceRow(str(path), {"text": text})


def _prompt_lines(path: Path) -> Iterator[SourceRow]:
    for number, line in _lines(path):
        yield SourceRow(f"{path}, line {number}", {"prompt": line.removesuffix("\n")})


PARSERS: dict[str, Callable[..., Iterator[SourceRow]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _document,
    ".md": _document,
}
