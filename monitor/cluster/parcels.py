"""Splitting a batch by the hash of its ids, into messages of a bounded size."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from monitor.arrays import Array, Ints
from monitor.cluster.messages import Block, Mark, Parcel, Remarks
from monitor.engine.intake import Encoded, portions
from monitor.store.blocks import pack_records

BLOCK_BYTES = 400_000
"""A parcel is closed when it has this much. Only one event's facts can make it larger than twice that."""
LARGEST_PARCEL = 8 << 20
REJECTS_IN_A_PARCEL = 50


def partition_of(records: Array, shards: int) -> Ints:
    """By `lo`, since the index and the sample rest on `hi` being even."""
    found: Ints = (records["lo"] % np.uint64(shards)).astype(np.int64)
    return found


def by_partition(records: Array, shards: int) -> list[Array]:
    partition = partition_of(records, shards)
    in_order = records.take(np.argsort(partition.astype(np.uint16), kind="stable"))
    return np.split(in_order, np.cumsum(np.bincount(partition, minlength=shards))[:-1])


def parcels(
    cluster: str, shards: int, encoded: Mapping[str, Encoded], remarks: Remarks, mark: Mark | None
) -> Iterator[tuple[int, bytes]]:
    """Each with its partition. The mark is in the last one of each, and the remarks go to the first partition."""
    blocks: list[list[Block]] = [[] for _ in range(shards)]
    for model, events in encoded.items():
        blocks[0] += [Block(model, irregular=dict(events.irregular))] if events.irregular else []
        split = by_partition(events.predictions, shards), by_partition(events.facts, shards)
        size = max(BLOCK_BYTES // max(events.predictions.itemsize, events.facts.itemsize), 1)
        for mine, predictions, facts in zip(blocks, *split, strict=True):
            for are_predictions, records in portions(predictions, facts, size):
                packed = pack_records(records)
                mine.append(Block(model, predictions=packed) if are_predictions else Block(model, facts=packed))

    for at in range(0, len(remarks.rejects), REJECTS_IN_A_PARCEL):
        some = Remarks(remarks.rejects[at : at + REJECTS_IN_A_PARCEL])
        yield 0, msgspec.msgpack.encode(Parcel(cluster, remarks=some))
    rest = msgspec.structs.replace(remarks, rejects=[])
    for partition, mine in enumerate(blocks):
        parcel, size = Parcel(cluster, remarks=rest if partition == 0 and rest != Remarks() else None), 0
        for block in mine:
            if size >= BLOCK_BYTES:
                yield partition, msgspec.msgpack.encode(parcel)
                parcel, size = Parcel(cluster), 0
            parcel.blocks.append(block)
            size += len(block.predictions) + len(block.facts)
        parcel.mark = mark
        if parcel != Parcel(cluster):
            yield partition, msgspec.msgpack.encode(parcel)
