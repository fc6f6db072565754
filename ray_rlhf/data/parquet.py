"""Reading Parquet's rows within the limits.

A few kilobytes of it can stand for gigabytes, through compression, run lengths or dictionaries.
So sizes are found first from the headers, and then from Arrow's arrays, before any row is built.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import PARQUET_PAGE, ROW_SIZE, VALUES

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**24
_VALUE_BYTES = 8


def read_parquet(file: IO[bytes], path: Path) -> Iterator[dict[str, Any]]:
    try:
        metadata, number = pq.read_metadata(file), 1
        for index in range(metadata.num_row_groups):
            for batch in _batches(file, metadata, index, f"{path}, from row {number}"):
                yield from _rows(batch, path, number)
                number += len(batch)
    except (pa.ArrowException, IndexError, KeyError) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _batches(file: IO[bytes], metadata: Any, index: int, where: str) -> Iterator[Any]:
    """Those of one row group."""
    group = metadata.row_group(index)
    columns = [group.column(number) for number in range(group.num_columns)]
    rows = max(group.num_rows, 1)
    size = sum(_unpacked(column.total_uncompressed_size, column.num_values) for column in columns)
    ROW_SIZE.check(group.total_byte_size / rows, f"{where}: a row")
    VALUES.check(sum(column.num_values for column in columns) / rows, f"{where}: a row")
    if size > PARQUET_PAGE.most:  # a page of each column is in memory at once
        pages = sum(max(_page_sizes(file, column), default=0) for column in columns)
        if pages > PARQUET_PAGE.most:
            advice = "if no row is huge, write the file with a smaller row_group_size"
            raise PARQUET_PAGE.error(f"{where}: a page", advice)
    # A text that repeats is stored once. It stays so until its row has been measured.
    repeated = [
        number
        for number, column in enumerate(columns)
        if column.physical_type == "BYTE_ARRAY" and _may_repeat_much(file, column)
    ]
    batch_rows = min(max(rows * _BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS)
    for number in list(repeated):  # Arrow would copy a huge dictionary twice more
        is_flat = not metadata.schema.column(number).max_repetition_level
        if is_flat and _dictionary_bytes(file, columns[number]) > ROW_SIZE.most:
            repeated.remove(number)
            batch_rows = 1
    reader = pq.ParquetFile(  # without a buffer of its own, it would read each column whole
        file, metadata=metadata, read_dictionary=repeated, buffer_size=2**20, pre_buffer=False
    )
    return reader.iter_batches(batch_rows, [index])


def _rows(batch: Any, path: Path, number: int) -> Iterator[dict[str, Any]]:
    """A batch is halved until it is within a row's limits, or is one row."""
    size, values = _measured(batch.to_struct_array())
    if len(batch) > 1 and (size > ROW_SIZE.most or values > VALUES.most):
        half = len(batch) // 2
        yield from _rows(batch.slice(0, half), path, number)
        yield from _rows(batch.slice(half), path, number + half)
        return
    ROW_SIZE.check(size, f"{path}, row {number}: the row")
    VALUES.check(values, f"{path}, row {number}: the row")
    columns = [  # a dictionary's values are slow to convert one by one
        column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column
        for column in batch.columns
    ]
    yield from pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()


def _measured(array: Any) -> tuple[int, int]:
    """Its bytes once dictionaries are written out, and the number of its values."""
    if isinstance(array, pa.StructArray):
        parts = [_measured(field) for field in array.flatten()]
        return sum(size for size, _ in parts), sum(values for _, values in parts)
    if isinstance(array, pa.MapArray):
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return _measured(array.values[start:end])
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        size, values = _measured(array.flatten())
        return size, values + len(array)
    if isinstance(array, pa.DictionaryArray) and not pa.types.is_primitive(array.type.value_type):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return pc.sum(lengths, min_count=0).as_py(), len(array)
    return array.nbytes, len(array)


def _unpacked(size: int, values: int) -> int:
    return max(size, values * _VALUE_BYTES)


def _may_repeat_much(file: IO[bytes], column: Any) -> bool:
    """Whether it has a dictionary that holds most of its text, or has long entries."""
    size = _dictionary_bytes(file, column)
    return size * column.num_values > _BATCH_BYTES and 2 * size > column.total_uncompressed_size


def _dictionary_bytes(file: IO[bytes], column: Any) -> int:
    if not column.has_dictionary_page:
        return 0
    file.seek(column.dictionary_page_offset)
    return _struct(file)[2]


def _page_sizes(file: IO[bytes], column: Any) -> Iterator[int]:
    """pyarrow does not show a page's header, whose fields are numbered in parquet.thrift."""
    start = column.dictionary_page_offset if column.has_dictionary_page else column.data_page_offset
    file.seek(start)
    while file.tell() < start + column.total_compressed_size:
        header = _struct(file)
        yield _unpacked(header[2], (header.get(5) or header.get(8) or {1: 0})[1])
        file.seek(max(header[3], 0), 1)


def _struct(file: IO[bytes]) -> dict[int, Any]:
    """The integers and structs within a struct in Thrift's compact protocol, by their numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _signed(_varint(file))
        if kind in (4, 5, 6):
            fields[number] = _signed(_varint(file))
        elif kind == 8:  # bytes
            file.seek(_varint(file), 1)
        elif kind == 12:
            fields[number] = _struct(file)
    return fields


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in count(0, 7):
        value |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            break
    return value


def _signed(zigzag: int) -> int:
    return (zigzag >> 1) ^ -(zigzag & 1)
