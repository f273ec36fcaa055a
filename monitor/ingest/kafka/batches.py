"""Checks the record batches that kafka-python fetches, so that no damaged or oversized one can stop the reading.

kafka-python decompresses a record batch whole, however large it gets, and raises at a damaged batch without saying
where it ends. It has no setting or callback for either. `checked_batches` therefore swaps in subclasses of the two
classes that parse a fetch. They give a placeholder for each record that cannot be read, and the decoder rejects it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count, islice
from typing import Any

import pyarrow as pa
from kafka.codec import snappy_decode
from kafka.consumer import fetcher
from kafka.errors import CorruptRecordError
from kafka.record import memory_records
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.record.memory_records import MemoryRecords
from kafka.record.util import decode_varint

from monitor.ingest.batch import Unreadable

MAX_RECORD_BATCH_BYTES = 64 << 20
"""The maximum size of one Kafka record batch, after decompression."""
_BLOCK_BYTES = 1 << 17
_HEADER = DefaultRecordBatch.HEADER_STRUCT
_ATTRIBUTES_INDEX = 5
"""The index, among the fields of a batch's header, of the field that names the codec."""
_STREAM_CODECS = {
    DefaultRecordBatch.CODEC_GZIP: "gzip",
    DefaultRecordBatch.CODEC_LZ4: "lz4",
    DefaultRecordBatch.CODEC_ZSTD: "zstd",
}


class UnreadableValue(bytes):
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
        value = UnreadableValue()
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
