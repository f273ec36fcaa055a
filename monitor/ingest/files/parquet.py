"""Reads the rows of a Parquet file, for `formats.read_rows`.

Parquet stores a repeated value once, so a small file can expand to more than the machine's memory. Each row group is
therefore measured before it is read.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from monitor.ingest.batch import Row
from monitor.ingest.files.expansion import ALWAYS_ALLOWED_BYTES, MAX_ROW_BYTES, check_expansion
from monitor.ingest.files.headers import Headers

MAX_RATIO = 1000
"""The maximum ratio of a file's expanded size to its stored size."""
BYTES_PER_VALUE = 8
ROW_BATCH_SIZE = 1000
_DICTIONARY_BATCH_SIZE = 100_000
"""The rows that are measured at once in a column whose strings are read as indexes into a dictionary."""
_PREFIX_BATCH_SIZE = 16
"""The rows that are measured at once in a column whose strings must be expanded to be measured."""
_REMEDY = "save it with only the columns that are used"


def read_parquet(file: IO[bytes], file_bytes: int, headers: Headers) -> Iterator[Row]:
    """Yield each row, numbered from 1. Raises ValueError if the file or a row expands too far."""
    parquet = pq.ParquetFile(file)
    names, row_number = headers.rename(parquet.schema_arrow.names), 0
    row_groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    declared_bytes = [_declared_bytes(group, parquet.schema) for group in row_groups]
    expanded_bytes = sum(declared_bytes)
    check_expansion(expanded_bytes, file_bytes, MAX_RATIO, _REMEDY)
    for index, group in enumerate(row_groups):
        string_bytes = longest_string = 0
        for total, longest in _measure_strings(file, parquet, index):
            string_bytes, longest_string = string_bytes + total, max(longest_string, longest)
            check_expansion(expanded_bytes + string_bytes, file_bytes, MAX_RATIO, _REMEDY)
        expanded_bytes += string_bytes
        row_bytes = max((declared_bytes[index] + string_bytes) // max(group.num_rows, 1), longest_string, 1)
        if row_bytes > MAX_ROW_BYTES:
            raise _too_large(row_number + 1, row_number + group.num_rows, MAX_ROW_BYTES, "a row")
        for batch in parquet.iter_batches(min(MAX_ROW_BYTES // row_bytes, ROW_BATCH_SIZE), [index]):
            if batch.nbytes > ALWAYS_ALLOWED_BYTES:
                raise _too_large(row_number + 1, row_number + len(batch), ALWAYS_ALLOWED_BYTES, "a few rows")
            fields = [_cast_field(field, name in headers.ids) for field, name in zip(batch.schema, names, strict=True)]
            batch = batch.cast(pa.schema(fields), safe=False).rename_columns(names)
            values_per_row = max(batch.nbytes // BYTES_PER_VALUE // len(batch), len(names))
            for row in _as_dicts(batch, headers.vectors):
                row_number += 1
                yield row_number, row, values_per_row


def _as_dicts(batch: pa.RecordBatch, vectors: frozenset[str]) -> list[Any]:
    """Return the rows. The lists at the paths in `vectors` become numpy arrays, with no Python object for a number."""
    if not vectors:
        return list(batch.to_pylist(maps_as_pydicts="lossy"))
    columns = [_values(column, name, vectors) for name, column in zip(batch.schema.names, batch.columns, strict=True)]
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: pa.Array, path: str, vectors: frozenset[str]) -> list[Any]:
    kind = column.type
    if pa.types.is_struct(kind) and any(each.startswith(f"{path}.") for each in vectors):
        children = [
            _values(each, f"{path}.{name}", vectors) for name, each in zip(kind.names, column.flatten(), strict=True)
        ]
        values: list[Any] = [dict(zip(kind.names, row, strict=True)) for row in zip(*children, strict=True)]
    elif path in vectors and _is_list_of_numbers(kind):
        numbers = column.flatten().to_numpy(zero_copy_only=False)
        ends = pc.list_value_length(column).fill_null(0).to_numpy().cumsum().tolist()
        values = [numbers[start:end] for start, end in pairwise([0, *ends])]
    else:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    return [value if is_valid else None for value, is_valid in zip(values, column.is_valid().to_pylist(), strict=True)]


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)))


def _cast_field(field: pa.Field, is_id: bool) -> pa.Field:
    """Return the Arrow field with the type to read it as. Only times change.

    Timestamps are truncated to microseconds, which is all that `datetime` holds. A timestamp that is part of an id
    loses its zone, because the ids of stored predictions were hashed without one.
    """
    if not pa.types.is_timestamp(field.type):
        return _without_nanoseconds(field)
    return field.with_type(pa.timestamp("us", "UTC" if field.type.tz and not is_id else None))


def _without_nanoseconds(field: pa.Field) -> pa.Field:
    """Return the field with microseconds for nanoseconds at any depth. Without pandas, Arrow cannot convert those."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_without_nanoseconds, kind.fields))
    elif pa.types.is_map(kind):
        kind = pa.map_(kind.key_field, _without_nanoseconds(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(_without_nanoseconds(kind.value_field))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_without_nanoseconds(kind.value_field))
    elif pa.types.is_timestamp(kind) and kind.unit == "ns":
        kind = pa.timestamp("us", kind.tz)
    elif kind == pa.duration("ns"):
        kind = pa.duration("us")
    elif kind == pa.time64("ns"):
        kind = pa.time64("us")
    return field.with_type(kind)


def _too_large(first_row: int, last_row: int, limit: int, subject: str) -> ValueError:
    return ValueError(
        f"in rows {first_row:,} to {last_row:,}, {subject} would expand to over {limit >> 20} MiB; {_REMEDY}"
    )


def _declared_bytes(group: Any, schema: Any) -> int:
    """Return the size of a row group's values according to the file's metadata, where a repeated string counts once."""
    chunks = [(group.column(i), max(schema.column(i).length, BYTES_PER_VALUE)) for i in range(group.num_columns)]
    return sum(max(chunk.total_uncompressed_size, chunk.num_values * width) for chunk, width in chunks)


def _measure_strings(file: IO[bytes], parquet: pq.ParquetFile, group_index: int) -> Iterator[tuple[int, int]]:
    """Yield the total and the maximum length of a row group's strings, a batch at a time.

    Only dictionary-encoded and prefix-encoded strings are measured, because the metadata understates their size.
    """
    group = parquet.metadata.row_group(group_index)
    chunks = [chunk for chunk in map(group.column, range(group.num_columns)) if chunk.physical_type == "BYTE_ARRAY"]
    # Strings that are stored by their common prefixes cannot be read as a dictionary.
    prefix_columns = [chunk.path_in_schema for chunk in chunks if "DELTA_BYTE_ARRAY" in chunk.encodings]
    dictionary_columns = [
        chunk.path_in_schema
        for chunk in chunks
        if any("DICTIONARY" in name for name in chunk.encodings)
        and not any("DELTA" in name for name in chunk.encodings)
    ]
    encoded = pq.ParquetFile(file, metadata=parquet.metadata, read_dictionary=dictionary_columns)
    for columns, batch_size in ((dictionary_columns, _DICTIONARY_BATCH_SIZE), (prefix_columns, _PREFIX_BATCH_SIZE)):
        if not columns:
            continue
        for batch in encoded.iter_batches(batch_size, [group_index], columns):
            for column in batch.columns:
                for lengths in _string_lengths(column):
                    yield pc.sum(lengths).as_py() or 0, pc.max(lengths).as_py() or 0


def _string_lengths(array: pa.Array) -> Iterator[pa.Array]:
    """Yield an array of string lengths for each leaf of a column, which may be nested."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        yield from (lengths.take(array.indices) for lengths in _string_lengths(array.dictionary))
    elif pa.types.is_struct(kind):
        yield from (lengths for child in array.flatten() for lengths in _string_lengths(child))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _string_lengths(array.storage)
    elif pa.types.is_nested(kind):
        yield from _string_lengths(array.values)
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield pc.binary_length(array)
    elif kind in (pa.string_view(), pa.binary_view()):
        yield pc.binary_length(array.cast(pa.large_binary()))
