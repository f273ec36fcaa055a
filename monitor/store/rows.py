"""Stores blocks of rows, and a small record about each day of rows. `monitor.rows` decides what they hold.

A block is a header and some *parts*. Each part is an Arrow stream, compressed unless it is a small one of the log. A
large block has a part for each column, so that a reader fetches only the columns that it wants. A small block has one.
"""

from collections.abc import Collection, Sequence
from typing import Literal, TypeVar

import msgspec
import pyarrow as pa
import sqlalchemy as sql

from monitor.store.database import Database
from monitor.store.schema import inbox, row_blocks, row_days

T = TypeVar("T")
Stream = Literal["predictions", "outcomes"]
STREAMS: tuple[Stream, ...] = ("predictions", "outcomes")

MIN_BYTES_BY_COLUMN = 256 << 10
"""A day's block of this size or more, before compression, has a part for each column."""
MIN_COMPRESSED_BYTES = 32 << 10
"""A smaller block of the log is written as it is. Encoding and compressing it would take longer than all the rest."""
_HEADER = 0
"""The number of the part that holds the header. The columns' parts count from 1."""

_OWN = row_blocks.c.shard == sql.bindparam("shard"), row_blocks.c.model == sql.bindparam("model")
_READ = (
    sql.select(row_blocks.c.body)
    .where(*_OWN, row_blocks.c.number == sql.bindparam("number"))
    .where(row_blocks.c.part.in_(sql.bindparam("parts", expanding=True)))
    .order_by(row_blocks.c.part)
)
_INSERT = row_blocks.insert()
_DELETE = row_blocks.delete().where(*_OWN, row_blocks.c.number == sql.bindparam("number"))
_UPDATE_DAY = row_days.update().filter_by(
    shard=sql.bindparam("of_shard"), model=sql.bindparam("of_model"), day=sql.bindparam("of_day")
)


class BlockHeader(msgspec.Struct, frozen=True):
    number: int  # a later block has a higher number
    stream: Stream
    day: int | None  # None for a block of the log, which may hold any days
    first: int  # the lowest and the highest value of the column `ts`
    last: int
    rows: int
    raw_bytes: int
    stored_bytes: int
    parts: tuple[tuple[str, ...], ...]  # the columns of each part

    @property
    def columns(self) -> set[str]:
        return {name for part in self.parts for name in part}


class RowTables:
    """One model's blocks and days in one shard, as one connection or as the calling thread's sees them."""

    def __init__(self, source: sql.Connection | Database, shard: int, model: str) -> None:
        self._source = source
        self._owner = {"shard": shard, "model": model}

    @property
    def _connection(self) -> sql.Connection:
        return self._source.connection if isinstance(self._source, Database) else self._source

    def headers(self) -> list[BlockHeader]:
        """Returns the blocks' headers, in order of their numbers."""
        query = sql.select(row_blocks.c.body).filter_by(**self._owner, part=_HEADER).order_by(row_blocks.c.number)
        return [msgspec.json.decode(body, type=BlockHeader) for body in self._connection.scalars(query)]

    def read(self, header: BlockHeader, columns: Collection[str]) -> pa.Table:
        """Returns those of the `columns` that the block has. Text, apart from the id, is dictionary-encoded."""
        return encode_text(self.read_as_stored(header, columns))

    def read_as_stored(self, header: BlockHeader, columns: Collection[str]) -> pa.Table:
        """Returns what `read` does, but with text that may be encoded or plain."""
        indexes = ([at for at, name in enumerate(names) if name in columns] for names in header.parts)
        wanted = {part: included for part, included in enumerate(indexes, 1) if included}
        bodies = self._connection.scalars(_READ, {**self._owner, "number": header.number, "parts": list(wanted)})
        parts = []
        for included, body in zip(wanted.values(), bodies, strict=True):
            options = pa.ipc.IpcReadOptions(included_fields=included, use_threads=False)
            parts.append(pa.ipc.open_stream(body, options=options).read_all())
        if len(parts) == 1:
            return parts[0]
        return pa.table({name: part[name] for part in parts for name in part.column_names})

    def write(self, number: int, stream: Stream, day: int | None, table: pa.Table) -> BlockHeader:
        """Stores a table that has the column `ts` and at least one row."""
        raw_bytes, names, times = table.nbytes, tuple(table.column_names), table["ts"].to_numpy()
        by_column = day is not None and raw_bytes >= MIN_BYTES_BY_COLUMN
        parts = tuple((name,) for name in names) if by_column else (names,)
        if day is None and raw_bytes < MIN_COMPRESSED_BYTES:
            bodies = [pack_table(table.combine_chunks(), None)]
        else:
            encoded = encode_text(table.combine_chunks())
            tables = [encoded.select(part) for part in parts] if by_column else [encoded]
            # LZ4 is several times faster. It serves the log, which is soon written again, and what hardly compresses.
            bodies = [pack_table(part, "lz4" if day is None or _is_noise(part) else "zstd") for part in tables]
        sizes = len(table), raw_bytes, sum(map(len, bodies))
        header = BlockHeader(number, stream, day, int(times.min()), int(times.max()), *sizes, parts)
        numbered = enumerate([msgspec.json.encode(header), *bodies], _HEADER)
        self._connection.execute(
            _INSERT, [{**self._owner, "number": number, "part": part, "body": body} for part, body in numbered]
        )
        return header

    def delete(self, headers: Sequence[BlockHeader]) -> None:
        if headers:
            self._connection.execute(_DELETE, [{**self._owner, "number": header.number} for header in headers])

    def days(self, kind: type[T]) -> dict[int, T]:
        """Returns the record of each day, by the day's number since the Unix epoch."""
        query = sql.select(row_days.c.day, row_days.c.body).filter_by(**self._owner)
        return {day: msgspec.json.decode(body, type=kind) for day, body in self._connection.execute(query)}

    def save_day(self, day: int, record: object | None) -> None:
        """Stores a day's record. None deletes it."""
        if record is None:
            self._connection.execute(row_days.delete().filter_by(**self._owner, day=day))
            return
        key, body = {**self._owner, "day": day}, {"body": msgspec.json.encode(record)}
        if not self._connection.execute(_UPDATE_DAY, {f"of_{name}": key[name] for name in key} | body).rowcount:
            self._connection.execute(row_days.insert(), key | body)


def shards_with_rows(connection: sql.Connection, model: str) -> list[int]:
    query = sql.select(row_days.c.shard).distinct().filter_by(model=model).order_by(row_days.c.shard)
    return list(connection.scalars(query))


def days_of_all_shards(connection: sql.Connection, model: str, kind: type[T]) -> list[tuple[int, T]]:
    query = sql.select(row_days.c.day, row_days.c.body).filter_by(model=model)
    return [(day, msgspec.json.decode(body, type=kind)) for day, body in connection.execute(query)]


def models_with_rows(database: Database) -> list[str]:
    return list(database.connection.scalars(sql.select(row_days.c.model).distinct().filter_by(shard=database.shard)))


def delete_rows(database: Database, model: str) -> None:
    """Deletes all of a model's rows in the database's shard."""
    for table in (row_blocks, row_days):
        database.connection.execute(table.delete().filter_by(shard=database.shard, model=model))
    database.connection.execute(inbox.update().filter_by(model=model).values(details=b""))


def _is_noise(table: pa.Table) -> bool:
    """Whether a table has only hashes and floating-point numbers."""
    return all(kind in (pa.uint64(), pa.float64()) or pa.types.is_fixed_size_list(kind) for kind in table.schema.types)


def pack_table(table: pa.Table, codec: str | None = "zstd") -> bytes:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def unpack_table(body: bytes) -> pa.Table:
    return pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def encode_text(table: pa.Table) -> pa.Table:
    """Dictionary-encodes each column of text, apart from the id, which seldom repeats."""
    for at, field in enumerate(table.schema):
        if pa.types.is_string(field.type) and field.name != "id":
            table = table.set_column(at, field.name, table.column(at).dictionary_encode())
    return table


def decode_text(table: pa.Table) -> pa.Table:
    """Undoes `encode_text`. A block is rewritten from plain text, so that no deleted row stays in a dictionary."""
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            table = table.set_column(at, field.name, table.column(at).cast(pa.string()))
    return table
