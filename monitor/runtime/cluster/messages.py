"""Defines what travels in a cluster, and splits a batch into messages of bounded size.

A `ShuffleMessage` goes from a forwarder to a shard through the cluster's topic. A `ShardOutput` goes from a shard to
the evaluator through the database. Both are MessagePack. Either may still be unread when the workers are upgraded, so
their field names are part of the stored format.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field

from monitor.aggregates.deltas import combine
from monitor.core.arrays import Array, Ints, conform
from monitor.core.times import MIN_TIME
from monitor.ingest.batch import Reject
from monitor.join.delta import OUTCOME_TIMES, PREDICTION_TIMES, JoinDelta
from monitor.join.joiner import JoinStats
from monitor.join.packed import PackedRowChange
from monitor.join.records import EncodedEvents, chunks
from monitor.store.blocks import pack_deltas, pack_records, unpack_deltas, unpack_records
from monitor.store.rows import pack_table

Partition = tuple[str, int]
"""A topic's name and a partition's number."""

TARGET_MESSAGE_BYTES = 400_000
"""A shuffle message is closed at this size. Only a single outcome's fields can make it more than twice as large."""
MAX_MESSAGE_BYTES = 8 << 20
REJECTS_PER_MESSAGE = 50


class Block(Struct, omit_defaults=True):
    """Some packed records of one model, or its data warnings."""

    model: str
    predictions: bytes = b""
    outcome_fields: bytes = field(default=b"", name="facts")
    data_warnings: dict[str, int] = field(default_factory=dict, name="irregular")
    details: bytes = b""  # for each of `predictions`, what the row store needs, if the model keeps rows


class ControlData(Struct, omit_defaults=True):
    """Information for the evaluator that belongs to no id. A shard only passes it on."""

    rejects: list[Reject] = []
    skipped: int = 0
    offsets: list[tuple[Partition, int]] = []  # how far the input partitions have been read
    topic_ids: dict[str, str] = {}
    lost_records: int = 0  # how many records Kafka deleted from the input topics before they were read
    lost_messages: int = field(default=0, name="lost_parcels")  # the same count for the cluster's topic
    remade_as: str = ""  # the new id of the cluster's topic, if that was deleted and created again


class WatermarkMessage(Struct):
    """Says that every record of `own_partitions` that arrived before `watermark` has been sent to the shard."""

    own_partitions: list[Partition] = field(name="mine")
    all_partitions: list[Partition] = field(name="every")  # of the input topics, whichever forwarder reads them
    watermark: int = field(default=MIN_TIME, name="until")


class ShuffleMessage(Struct, omit_defaults=True):
    """One message of the cluster's topic. The watermark covers the blocks of this message too."""

    cluster_id: str = field(name="cluster")
    blocks: list[Block] = []
    control: ControlData | None = field(default=None, name="remarks")
    watermark: WatermarkMessage | None = field(default=None, name="mark")


class PackedDelta(Struct):
    """One model's `JoinDelta` as bytes, with the shard's join gauges.

    The shard sums the cells and sends only the times of each event, so that the evaluator has little left to do.
    """

    stats: JoinStats = field(name="census")
    statuses: dict[str, int]
    late_outcomes: int = field(name="late")
    cells: bytes = field(name="changes")
    predictions: bytes
    outcomes: bytes
    row_changes: list[PackedRowChange] = field(name="calls")

    @classmethod
    def pack(cls, delta: JoinDelta, stats: JoinStats) -> Self:
        return cls(
            stats=stats,
            statuses=dict(delta.statuses),
            late_outcomes=delta.late_outcomes,
            cells=pack_deltas(combine(delta.cells)),
            predictions=_pack_fields(delta.predictions, PREDICTION_TIMES),
            outcomes=_pack_fields(delta.outcomes, OUTCOME_TIMES),
            row_changes=[PackedRowChange.pack(change) for change in delta.row_changes],
        )

    def unpack(self, prediction_dtype: np.dtype) -> JoinDelta:
        """Returns the delta, for a `DeltaQueue`. Records that were packed with fewer fields are padded with zeros."""
        return JoinDelta(
            predictions=conform(unpack_records(self.predictions), PREDICTION_TIMES),
            outcomes=conform(unpack_records(self.outcomes), OUTCOME_TIMES),
            row_changes=[change.unpack(prediction_dtype) for change in self.row_changes],
            cells=[unpack_deltas(self.cells)],
            statuses=self.statuses,
            late_outcomes=self.late_outcomes,
        )


def _pack_fields(records: Array, dtype: np.dtype) -> bytes:
    return pack_records(records[list(dtype.names or ())].astype(dtype))


class ShardOutput(Struct, omit_defaults=True):
    """What one commit of a shard leaves for the evaluator. A forwarder writes one too, with only `sampled_cells`."""

    shard: int = 0
    deltas: dict[str, PackedDelta] = field(default_factory=dict, name="shares")  # by model
    control: list[ControlData] = field(default_factory=list, name="remarks")
    sampled_cells: dict[str, bytes] = field(default_factory=dict, name="sampled")  # by model; see `JoinDelta`


def split_by_shard(records: Array, shards: int) -> list[Array]:
    """Splits records by the hash of their ids into one array for each partition of the cluster's topic.

    The split uses the low half of the hash, since the index and the feature sample need the high half to stay uniform.
    In a join by unit, the low half is the unit's hash, so all of a unit's events go to one shard.
    """
    return [records.take(positions) for positions in _positions_by_shard(records, shards)]


def _positions_by_shard(records: Array, shards: int) -> list[Ints]:
    partition = (records["id_lo"] % np.uint64(shards)).astype(np.int64)
    order = np.argsort(partition.astype(np.uint16), kind="stable")
    return np.split(order, np.cumsum(np.bincount(partition, minlength=shards))[:-1])


def shuffle_messages(
    cluster_id: str,
    shards: int,
    encoded: Mapping[str, EncodedEvents],
    control: ControlData,
    watermark: WatermarkMessage | None,
) -> Iterator[tuple[int, bytes]]:
    """Yields the messages for one batch, each with its partition. `encoded` has the batch's events by model.

    The control data goes to partition 0, and the watermark goes in the last message of every partition.
    """
    for at in range(0, len(control.rejects), REJECTS_PER_MESSAGE):
        rejects = ControlData(control.rejects[at : at + REJECTS_PER_MESSAGE])
        yield 0, msgspec.msgpack.encode(ShuffleMessage(cluster_id, control=rejects))
    control = msgspec.structs.replace(control, rejects=[])
    for partition, blocks in enumerate(_blocks_by_partition(encoded, shards)):
        message, size = ShuffleMessage(cluster_id), 0
        if partition == 0 and control != ControlData():
            message.control = control
        for block in blocks:
            if size >= TARGET_MESSAGE_BYTES:
                yield partition, msgspec.msgpack.encode(message)
                message, size = ShuffleMessage(cluster_id), 0
            message.blocks.append(block)
            size += len(block.predictions) + len(block.outcome_fields) + len(block.details)
        message.watermark = watermark
        if message != ShuffleMessage(cluster_id):
            yield partition, msgspec.msgpack.encode(message)


def _blocks_by_partition(encoded: Mapping[str, EncodedEvents], shards: int) -> Sequence[list[Block]]:
    partitions: list[list[Block]] = [[] for _ in range(shards)]
    for model, events in encoded.items():
        if events.data_warnings:
            partitions[0].append(Block(model, data_warnings=dict(events.data_warnings)))
        details = events.details.combine_chunks() if events.details else None
        split = _positions_by_shard(events.predictions, shards), split_by_shard(events.outcome_fields, shards)
        prediction_bytes = events.predictions.itemsize + (_max_row_bytes(details) if details else 0)
        size = max(TARGET_MESSAGE_BYTES // max(prediction_bytes, events.outcome_fields.itemsize), 1)
        for blocks, positions, outcome_fields in zip(partitions, *split, strict=True):
            for are_predictions, chunk in chunks(positions, outcome_fields, size):
                if are_predictions:
                    packed = pack_table(details.take(chunk)) if details else b""
                    blocks.append(Block(model, pack_records(events.predictions.take(chunk)), details=packed))
                else:
                    blocks.append(Block(model, outcome_fields=pack_records(chunk)))
    return partitions


def _max_row_bytes(table: pa.Table) -> int:
    """Returns a bound on the size of one row of a table of numbers and text."""
    texts = (column for column in table.columns if pa.types.is_string(column.type))
    return 8 * int(table.num_columns) + sum(pc.max(pc.binary_length(text)).as_py() or 0 for text in texts)
