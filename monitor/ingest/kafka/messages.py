"""A topic's Kafka messages as records.

Kafka record batches, expanded within a size limit. The records of an unreadable batch are marked and passed over.

kafka-python expands a compressed batch whole, and raises at a damaged one without saying where it ends. It has no
setting or callback for either, so `checked_batches` gives it subclasses of its two classes that parse a fetch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
from kafka.codec import snappy_decode
from kafka.consumer import fetcher
from kafka.errors import CorruptRecordError
from kafka.record import memory_records
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.record.memory_records import MemoryRecords
from kafka.record.util import decode_varint

from monitor.core.arrays import Ints
from monitor.ingest.batch import Kind, Records, Unreadable
from monitor.ingest.json import excerpt, read_json
from monitor.ingest.kafka.registry import Registry

LARGEST_BATCH = 64 << 20
"""Bytes, once expanded."""
_BLOCK = 1 << 17
_HEADER = DefaultRecordBatch.HEADER_STRUCT
_ATTRIBUTES = 5  # a position in the header
_STREAM_CODECS = {
    DefaultRecordBatch.CODEC_GZIP: "gzip",
    DefaultRecordBatch.CODEC_LZ4: "lz4",
    DefaultRecordBatch.CODEC_ZSTD: "zstd",
}

LARGEST_MESSAGE = 16 << 20
_OFFSET_BITS = 48


class LostValue(bytes):
    """The value of a record that could not be read. It is empty bytes, because the client takes its length."""

    problem: Unreadable


@dataclass
class Budget:
    """Bytes of batches that have been expanded. Past `limit`, further batches are left for a later fetch."""

    limit: int
    used: int = 0


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def checked_batches(limit: int) -> Iterator[Budget]:
    """Polls within this block stop expanding batches at `limit` bytes, and give a LostValue for each bad record."""
    fetcher.MemoryRecords, memory_records.DefaultRecordBatch = _BudgetedRecords, _CheckedBatch
    token = _budget.set(budget := Budget(limit))
    try:
        yield budget
    finally:
        _budget.reset(token)


@lru_cache(maxsize=10_000)
def _checksum_failures(base_offset: int, checksum: int) -> Iterator[int]:
    return count(1)


class _BudgetedRecords(MemoryRecords):  # type: ignore[misc]
    def next_batch(self) -> Any:
        budget = _budget.get()
        return None if budget and budget.used >= budget.limit else MemoryRecords.next_batch(self)


class _CheckedBatch(DefaultRecordBatch):  # type: ignore[misc]
    is_intact = True

    def __init__(self, buffer: memoryview) -> None:
        DefaultRecordBatch.__init__(self, buffer)
        self.raw = buffer

    def validate_crc(self) -> bool:
        """The first failure makes the client raise, so a batch that was damaged in transit is fetched again."""
        self.is_intact = DefaultRecordBatch.validate_crc(self)
        return self.is_intact or next(_checksum_failures(self.base_offset, self.crc)) > 1

    def __iter__(self) -> Iterator[Any]:
        body = self._expanded()
        if isinstance(body, Unreadable):
            # A damaged header may be wrong in either number.
            size = max(min(self.records_count, self.last_offset_delta + 1), 1)
            yield from (self._lost(self.base_offset + at, body) for at in range(size))
            return
        if budget := _budget.get():
            budget.used += len(body)
        batch = self._uncompressed(body, self.records_count) if self.compression_type else self
        done, record = 0, None
        try:
            for record in iter(batch.next, None):
                yield record
                done += 1
        except CorruptRecordError:
            yield from self._one_by_one(body, done, record.offset + 1 if record else self.base_offset)

    def _expanded(self) -> bytes | memoryview | Unreadable:
        if not self.is_intact:
            return Unreadable("bad_batch", "its Kafka batch is damaged: the checksum is wrong", "")
        body, codec = self.raw[_HEADER.size :], self.compression_type
        try:
            expanded = _decompress(body, codec) if codec else body
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            return Unreadable("bad_batch", f"its Kafka batch cannot be decompressed: {error!r}", "")
        if len(expanded) > LARGEST_BATCH:
            return Unreadable("too_large", f"its Kafka batch expands to over {LARGEST_BATCH >> 20} MiB", "")
        return expanded

    def _one_by_one(self, body: bytes | memoryview, done: int, offset: int) -> Iterator[Any]:
        """Reads the records after the first `done` separately, so that a bad record costs the others nothing."""
        records = islice(_split(body), done, None)
        for _ in range(min(self.records_count, self.last_offset_delta + 1) - done):
            try:
                record = next(self._uncompressed(next(records, b""), 1))
            except CorruptRecordError as error:
                record = self._lost(offset, Unreadable("bad_batch", f"not a valid Kafka record: {error}", ""))
            offset = record.offset + 1
            yield record

    def _uncompressed(self, body: bytes | memoryview, size: int) -> Any:
        """A batch with this one's header, and `size` records in `body`."""
        header = list(_HEADER.unpack_from(self.raw))
        header[_ATTRIBUTES] &= ~self.CODEC_MASK
        return DefaultRecordBatch(_HEADER.pack(*header[:-1], size) + body)

    def _lost(self, offset: int, problem: Unreadable) -> Any:
        value = LostValue()
        value.problem = problem
        # A damaged header's time could be anything, so the earliest time stands in: it moves no clock.
        return DefaultRecord(0, offset, self.first_timestamp if self.is_intact else 1, 0, None, value, [])


def _decompress(body: memoryview, codec: int) -> bytes:
    """Stops just past LARGEST_BATCH. Snappy has no stream to stop, but cannot expand more than 22 times."""
    if codec == DefaultRecordBatch.CODEC_SNAPPY:
        return bytes(snappy_decode(bytes(body)))
    with pa.input_stream(pa.py_buffer(body), _STREAM_CODECS[codec]) as stream:
        return b"".join(islice(iter(partial(stream.read, _BLOCK), b""), LARGEST_BATCH // _BLOCK + 1))


def _split(body: bytes | memoryview) -> Iterator[bytes | memoryview]:
    """Each record starts with its length. Ends where that cannot be read."""
    start = 0
    while start < len(body):
        try:
            length, after = decode_varint(body, start)
        except (ValueError, IndexError):
            return
        if length < 0:
            return
        yield body[start : after + length]
        start = after + length


def as_records(
    topic: str, kind: Kind | None, messages: list[Any], registry: Registry | None, reads_keys: bool
) -> Records:
    """The records have no times yet. Keys are looked up in the registry only if `reads_keys`. Raises RegistryDown."""
    places = np.array([message.partition << _OFFSET_BITS | message.offset for message in messages], np.int64)
    values, keys = [message.value for message in messages], None
    if max(map(len, filter(None, values)), default=0) > LARGEST_MESSAGE:
        values = [*map(_within_limit, values)]
    if LostValue in set(map(type, values)):
        values = [value.problem if isinstance(value, LostValue) else value for value in values]
    if registry:
        values = [*map(registry.read, values)]
        keys = [registry.read_key(_within_limit(message.key)) for message in messages] if reads_keys else None

    def origin(place: int) -> str:
        return f"topic {topic}, partition {place >> _OFFSET_BITS}, offset {place & (1 << _OFFSET_BITS) - 1}"

    def envelope(at: int) -> tuple[Any, dict[str, str | None]]:
        headers = {name: _text(value) for name, value in messages[at].headers}
        return _key(keys[at] if keys else _within_limit(messages[at].key)), headers

    return Records(kind, values, places, origin, topic=topic, envelope=envelope)


def partitions_of(records: Records) -> Ints:
    return records.positions >> _OFFSET_BITS


def _within_limit(value: bytes | None) -> bytes | Unreadable | None:
    if value is None or len(value) <= LARGEST_MESSAGE:
        return value
    detail = f"the message has {len(value):,} bytes, and the limit is {LARGEST_MESSAGE >> 20} MiB"
    return Unreadable("too_large", detail, excerpt(value))


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _key(key: Any) -> Any:
    """Text, unless it is a JSON object."""
    if not isinstance(key, bytes):
        return key
    return found if key.startswith(b"{") and isinstance(found := read_json(key), dict) else _text(key)
