"""Splitting a batch by the hash of its ids, into messages of a bounded size.

What travels in a cluster: parcels from the forwarders to the shards, and digests from the shards to the evaluator.

Both are MessagePack, and part of the stored format.
"""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
from msgspec import Struct

from monitor.core.arrays import Array, Ints
from monitor.core.times import MIN_TIME
from monitor.engine.intake import Encoded, chunks
from monitor.ingest.batch import Reject
from monitor.join.joiner import JoinStats
from monitor.store.blocks import pack_records

PREDICTION_NOTE = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("version", "<u2"), ("lag_seconds", "<u4")])
OUTCOME_NOTE = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("first", "?"), ("lag", "<i8")])
"""All that the evaluator needs of each event, to know the rhythm of the traffic."""

Partition = tuple[str, int]

BLOCK_BYTES = 400_000
"""A parcel is closed when it has this much. Only one event's facts can make it larger than twice that."""
MAX_MESSAGE_BYTES = 8 << 20
REJECTS_PER_MESSAGE = 50


class Block(Struct, omit_defaults=True):
    """Some packed records of one model."""

    model: str
    predictions: bytes = b""
    facts: bytes = b""
    irregular: dict[str, int] = {}


class ControlData(Struct, omit_defaults=True):
    """What belongs to no id."""

    rejects: list[Reject] = []
    skipped: int = 0
    offsets: list[tuple[Partition, int]] = []
    topic_ids: dict[str, str] = {}
    lost_records: int = 0
    lost_parcels: int = 0
    remade_as: str = ""  # the new id of the cluster's own topic


class WatermarkMessage(Struct):
    """Every record of `mine` that arrived before `until` is in this parcel or an earlier one."""

    mine: list[Partition]
    every: list[Partition]
    until: int = MIN_TIME


class ShuffleMessage(Struct, omit_defaults=True):
    cluster: str
    blocks: list[Block] = []
    remarks: ControlData | None = None
    mark: WatermarkMessage | None = None


class Call(Struct):
    """Of one of a Follower's methods, with its three Entries packed."""

    are_predictions: bool
    entries: list[tuple[bytes, bytes]]


class Share(Struct):
    """What one shard's join made of one model's events."""

    census: JoinStats
    statuses: dict[str, int]
    late: int
    changes: bytes
    predictions: bytes  # notes
    outcomes: bytes
    calls: list[Call]


class ShardOutput(Struct, omit_defaults=True):
    shard: int = 0
    shares: dict[str, Share] = {}
    remarks: list[ControlData] = []
    sampled: dict[str, bytes] = {}  # from a forwarder: the changes of a sample that has had its bins fitted


def partition_of(records: Array, shards: int) -> Ints:
    """By `lo`, since the index and the sample rest on `hi` being even."""
    found: Ints = (records["lo"] % np.uint64(shards)).astype(np.int64)
    return found


def by_partition(records: Array, shards: int) -> list[Array]:
    partition = partition_of(records, shards)
    in_order = records.take(np.argsort(partition.astype(np.uint16), kind="stable"))
    return np.split(in_order, np.cumsum(np.bincount(partition, minlength=shards))[:-1])


def parcels(
    cluster: str, shards: int, encoded: Mapping[str, Encoded], remarks: ControlData, mark: WatermarkMessage | None
) -> Iterator[tuple[int, bytes]]:
    """Each with its partition. The mark is in the last one of each, and the remarks go to the first partition."""
    blocks: list[list[Block]] = [[] for _ in range(shards)]
    for model, events in encoded.items():
        blocks[0] += [Block(model, irregular=dict(events.irregular))] if events.irregular else []
        split = by_partition(events.predictions, shards), by_partition(events.facts, shards)
        size = max(BLOCK_BYTES // max(events.predictions.itemsize, events.facts.itemsize), 1)
        for mine, predictions, facts in zip(blocks, *split, strict=True):
            for are_predictions, records in chunks(predictions, facts, size):
                packed = pack_records(records)
                mine.append(Block(model, predictions=packed) if are_predictions else Block(model, facts=packed))

    for at in range(0, len(remarks.rejects), REJECTS_PER_MESSAGE):
        some = ControlData(remarks.rejects[at : at + REJECTS_PER_MESSAGE])
        yield 0, msgspec.msgpack.encode(ShuffleMessage(cluster, remarks=some))
    rest = msgspec.structs.replace(remarks, rejects=[])
    for partition, mine in enumerate(blocks):
        parcel, size = ShuffleMessage(cluster, remarks=rest if partition == 0 and rest != ControlData() else None), 0
        for block in mine:
            if size >= BLOCK_BYTES:
                yield partition, msgspec.msgpack.encode(parcel)
                parcel, size = ShuffleMessage(cluster), 0
            parcel.blocks.append(block)
            size += len(block.predictions) + len(block.facts)
        parcel.mark = mark
        if parcel != ShuffleMessage(cluster):
            yield partition, msgspec.msgpack.encode(parcel)
