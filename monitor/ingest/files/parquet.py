"""A Parquet file's rows. Each row group is measured before it is read, since Parquet stores a repeated value once."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from monitor.ingest.batch import Row
from monitor.ingest.files.expansion import ALWAYS_READ, LONGEST_ROW, require_ratio
from monitor.ingest.files.headers import Headers

RATIO = 1000
BYTES_PER_VALUE = 8
ROW_BATCH_SIZE = 1000
_MEASURED_BATCH_SIZE, _MEASURED_AT_ONCE_IF_EXPANDED = 100_000, 16
_REMEDY = "save it with only the columns that are used"


def read_parquet(file: IO[bytes], size: int, headers: Headers) -> Iterator[Row]:
    """`size` is the file's, in bytes."""
    parquet = pq.ParquetFile(file)
    names, number = headers.rename(parquet.schema_arrow.names), 0
    groups = [parquet.metadata.row_group(at) for at in range(parquet.num_row_groups)]
    declared = [_declared_size(group, parquet.schema) for group in groups]
    require_ratio(expanded := sum(declared), size, RATIO, _REMEDY)
    for at, group in enumerate(groups):
        text = longest = 0
        for total, most in _text_sizes(file, parquet, at):
            text, longest = text + total, max(longest, most)
            require_ratio(expanded + text, size, RATIO, _REMEDY)
        expanded += text
        row_size = max((declared[at] + text) // max(group.num_rows, 1), longest, 1)
        if row_size > LONGEST_ROW:
            raise _too_large(number + 1, number + group.num_rows, LONGEST_ROW, "a row")
        for batch in parquet.iter_batches(min(LONGEST_ROW // row_size, ROW_BATCH_SIZE), [at]):
            if batch.nbytes > ALWAYS_READ:
                raise _too_large(number + 1, number + len(batch), ALWAYS_READ, "a few rows")
            fields = [_as_read(field, name in headers.ids) for field, name in zip(batch.schema, names, strict=True)]
            batch = batch.cast(pa.schema(fields), safe=False).rename_columns(names)
            values = max(batch.nbytes // BYTES_PER_VALUE // len(batch), len(names))
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield number, row, values


def _as_read(field: pa.Field, is_id: bool) -> pa.Field:
    """Python's times hold microseconds. A time within an id is spelt without its zone, as stored ids have it."""
    if not pa.types.is_timestamp(field.type):
        return field
    return field.with_type(pa.timestamp("us", "UTC" if field.type.tz and not is_id else None))


def _too_large(first: int, last: int, limit: int, what: str) -> ValueError:
    return ValueError(f"in rows {first:,} to {last:,}, {what} would expand to over {limit >> 20} MiB; {_REMEDY}")


def _declared_size(group: Any, schema: Any) -> int:
    """The bytes of a row group's values, as far as the file's metadata tells. A repeated text counts once."""
    chunks = [(group.column(at), max(schema.column(at).length, BYTES_PER_VALUE)) for at in range(group.num_columns)]
    return sum(max(chunk.total_uncompressed_size, chunk.num_values * width) for chunk, width in chunks)


def _text_sizes(file: IO[bytes], parquet: pq.ParquetFile, at: int) -> Iterator[tuple[int, int]]:
    """Yields the total and the greatest length of a row group's repeated texts, a part of a column at a time."""
    group = parquet.metadata.row_group(at)
    texts = [chunk for chunk in map(group.column, range(group.num_columns)) if chunk.physical_type == "BYTE_ARRAY"]
    # Texts that are stored by their common prefixes cannot be read as a dictionary.
    by_prefix = [chunk.path_in_schema for chunk in texts if "DELTA_BYTE_ARRAY" in chunk.encodings]
    by_index = [
        chunk.path_in_schema
        for chunk in texts
        if any("DICTIONARY" in name for name in chunk.encodings)
        and not any("DELTA" in name for name in chunk.encodings)
    ]
    encoded = pq.ParquetFile(file, metadata=parquet.metadata, read_dictionary=by_index)
    for paths, rows in ((by_index, _MEASURED_BATCH_SIZE), (by_prefix, _MEASURED_AT_ONCE_IF_EXPANDED)):
        for batch in encoded.iter_batches(rows, [at], paths) if paths else ():
            for lengths in (found for column in batch.columns for found in _lengths(column)):
                yield pc.sum(lengths).as_py() or 0, pc.max(lengths).as_py() or 0


def _lengths(array: pa.Array) -> Iterator[pa.Array]:
    """Yields the lengths of the texts at each leaf of a column."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        yield from (lengths.take(array.indices) for lengths in _lengths(array.dictionary))
    elif pa.types.is_struct(kind):
        yield from (lengths for child in array.flatten() for lengths in _lengths(child))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _lengths(array.storage)
    elif pa.types.is_nested(kind):
        yield from _lengths(array.values)
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield pc.binary_length(array)
    elif kind in (pa.string_view(), pa.binary_view()):
        yield pc.binary_length(array.cast(pa.large_binary()))
