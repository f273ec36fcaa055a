"""Turns what kafka-python fetches into `Records`, so that no damaged or oversized message can stop the reading.

kafka-python decompresses a record batch whole, however large it gets, and raises at a damaged batch without saying
where it ends. It has no setting or callback for either. `checked_batches` therefore swaps in subclasses of the two
classes that parse a fetch. They give a placeholder for each record that cannot be read, and `as_records` turns the
placeholders into `Unreadable` payloads, which the decoder rejects.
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

MAX_MESSAGE_BYTES = 16 << 20
MAX_RECORD_BATCH_BYTES = 64 << 20
"""The maximum size of one Kafka record batch, after decompression."""
_OFFSET_BITS = 48
"""A record's position has its offset in this many low bits, and its partition above them."""
_BLOCK_BYTES = 1 << 17
_HEADER = DefaultRecordBatch.HEADER_STRUCT
_ATTRIBUTES_INDEX = 5
"""The index, among the fields of a batch's header, of the field that names the codec."""
_STREAM_CODECS = {
    DefaultRecordBatch.CODEC_GZIP: "gzip",
    DefaultRecordBatch.CODEC_LZ4: "lz4",
    DefaultRecordBatch.CODEC_ZSTD: "zstd",
}


def as_records(
    topic: str, kind: Kind | None, messages: list[Any], registry: Registry | None, reads_keys: bool
) -> Records:
    """Convert one topic's messages. The caller adds their arrival times.

    Values are decoded through the schema registry if there is one, and keys too if `reads_keys`. Raises RegistryDown.
    """
    positions = np.array([message.partition << _OFFSET_BITS | message.offset for message in messages], np.int64)
    values, keys = [message.value for message in messages], None
    if max(map(len, filter(None, values)), default=0) > MAX_MESSAGE_BYTES:
        values = [*map(_limit_size, values)]
    if _UnreadableValue in set(map(type, values)):
        values = [value.problem if isinstance(value, _UnreadableValue) else value for value in values]
    if registry:
        values = [*map(registry.read, values)]
        keys = [registry.read_key(_limit_size(message.key)) for message in messages] if reads_keys else None

    def origin(position: int) -> str:
        return f"topic {topic}, partition {position >> _OFFSET_BITS}, offset {position & (1 << _OFFSET_BITS) - 1}"

    def envelope(index: int) -> tuple[Any, dict[str, str | None]]:
        headers = {name: _as_text(value) for name, value in messages[index].headers}
        return _parse_key(keys[index] if keys else _limit_size(messages[index].key)), headers

    return Records(kind, values, positions, origin, topic=topic, envelope=envelope)


def partitions_of(records: Records) -> Ints:
    """Return the Kafka partition that each record was read from."""
    return records.positions >> _OFFSET_BITS


def _limit_size(value: bytes | None) -> bytes | Unreadable | None:
    if value is None or len(value) <= MAX_MESSAGE_BYTES:
        return value
    detail = f"the message has {len(value):,} bytes, and the limit is {MAX_MESSAGE_BYTES >> 20} MiB"
    return Unreadable("too_large", detail, excerpt(value))


def _as_text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _parse_key(key: Any) -> Any:
    """Return a raw key as a JSON object if it is one, and otherwise as text."""
    if not isinstance(key, bytes):
        return key
    return parsed if key.startswith(b"{") and isinstance(parsed := read_json(key), dict) else _as_text(key)


class _UnreadableValue(bytes):
    """The placeholder for a record that could not be read. It is empty bytes, because the client takes its length."""

    problem: Unreadable


@dataclass
class Budget:
    """Counts the decompressed bytes of record batches. At `limit`, further batches are left for a later fetch."""

    limit: int
    used: int = 0


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)
"""The client constructs the subclasses below itself, so the budget cannot reach them as an argument."""


@contextmanager
def checked_batches(limit: int) -> Iterator[Budget]:
    """Make polls within this block stop decompressing at `limit` bytes, and give a placeholder for each bad record."""
    fetcher.MemoryRecords, memory_records.DefaultRecordBatch = _BudgetedRecords, _CheckedBatch
    token = _budget.set(budget := Budget(limit))
    try:
        yield budget
    finally:
        _budget.reset(token)


@lru_cache(maxsize=10_000)
def _checksum_failure_counter(base_offset: int, checksum: int) -> Iterator[int]:
    """Return the counter of one batch's failed checksums. It is cached here, because a failure ends the connection."""
    return count(1)


class _BudgetedRecords(MemoryRecords):  # type: ignore[misc]
    def next_batch(self) -> Any:
        budget = _budget.get()
        return None if budget and budget.used >= budget.limit else MemoryRecords.next_batch(self)


class _CheckedBatch(DefaultRecordBatch):  # type: ignore[misc]
    """A record batch that yields placeholders where it is damaged or too large, instead of raising."""

    is_intact = True

    def __init__(self, buffer: memoryview) -> None:
        DefaultRecordBatch.__init__(self, buffer)
        self.raw = buffer

    def validate_crc(self) -> bool:
        """Check the batch's checksum, but report a bad checksum to the client only the first time.

        That report makes the client raise, so a batch that was damaged in transit is fetched again. A second failure
        means that the broker's copy is damaged, and its records become placeholders.
        """
        self.is_intact = DefaultRecordBatch.validate_crc(self)
        return self.is_intact or next(_checksum_failure_counter(self.base_offset, self.crc)) > 1

    def __iter__(self) -> Iterator[Any]:
        body = self._decompressed_body()
        if isinstance(body, Unreadable):
            # In a damaged header either count may be wrong, so the smaller is used.
            record_count = max(min(self.records_count, self.last_offset_delta + 1), 1)
            yield from (self._placeholder(self.base_offset + index, body) for index in range(record_count))
            return
        if budget := _budget.get():
            budget.used += len(body)
        batch = self._plain_batch(body, self.records_count) if self.compression_type else self
        done, record = 0, None
        try:
            for record in iter(batch.next, None):
                yield record
                done += 1
        except CorruptRecordError:
            yield from self._read_singly(body, done, record.offset + 1 if record else self.base_offset)

    def _decompressed_body(self) -> bytes | memoryview | Unreadable:
        if not self.is_intact:
            return Unreadable("bad_batch", "its Kafka batch is damaged: the checksum is wrong", "")
        body, codec = self.raw[_HEADER.size :], self.compression_type
        try:
            decompressed = _decompress(body, codec) if codec else body
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            return Unreadable("bad_batch", f"its Kafka batch cannot be decompressed: {error!r}", "")
        if len(decompressed) > MAX_RECORD_BATCH_BYTES:
            return Unreadable("too_large", f"its Kafka batch expands to over {MAX_RECORD_BATCH_BYTES >> 20} MiB", "")
        return decompressed

    def _read_singly(self, body: bytes | memoryview, done: int, offset: int) -> Iterator[Any]:
        """Read each record after the first `done` separately, so that a bad record does not take others with it."""
        records = islice(_split_records(body), done, None)
        for _ in range(min(self.records_count, self.last_offset_delta + 1) - done):
            try:
                record = next(self._plain_batch(next(records, b""), 1))
            except CorruptRecordError as error:
                record = self._placeholder(offset, Unreadable("bad_batch", f"not a valid Kafka record: {error}", ""))
            offset = record.offset + 1
            yield record

    def _plain_batch(self, body: bytes | memoryview, record_count: int) -> Any:
        """Return an uncompressed batch that has this batch's header and the records in `body`."""
        header = list(_HEADER.unpack_from(self.raw))
        header[_ATTRIBUTES_INDEX] &= ~self.CODEC_MASK
        return DefaultRecordBatch(_HEADER.pack(*header[:-1], record_count) + body)

    def _placeholder(self, offset: int, problem: Unreadable) -> Any:
        value = _UnreadableValue()
        value.problem = problem
        # A damaged header's timestamp could be anything, so it is replaced by 1 ms, too early to move any clock.
        # The arguments are the size, offset, timestamp, timestamp type, Kafka key, value and headers.
        return DefaultRecord(0, offset, self.first_timestamp if self.is_intact else 1, 0, None, value, [])


def _decompress(body: memoryview, codec: int) -> bytes:
    """Decompress up to just past MAX_RECORD_BATCH_BYTES. Snappy cannot stop early, but expands at most 22 times."""
    if codec == DefaultRecordBatch.CODEC_SNAPPY:
        return bytes(snappy_decode(bytes(body)))
    with pa.input_stream(pa.py_buffer(body), _STREAM_CODECS[codec]) as stream:
        blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
        return b"".join(islice(blocks, MAX_RECORD_BATCH_BYTES // _BLOCK_BYTES + 1))


def _split_records(body: bytes | memoryview) -> Iterator[bytes | memoryview]:
    """Yield the bytes of each record, which start with its length. Stop at a length that cannot be read."""
    start = 0
    while start < len(body):
        try:
            length, after_length = decode_varint(body, start)
        except (ValueError, IndexError):
            return
        if length < 0:
            return
        yield body[start : after_length + length]
        start = after_length + length
