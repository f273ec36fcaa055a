"""Divides a single daemon's rows among a cluster's shards, so that each row lies where its later outcomes will go."""

import numpy as np
import pyarrow as pa

from monitor.core.arrays import Array, Ints
from monitor.core.times import DAY
from monitor.ingest.tables import hash_ids
from monitor.rows import schema
from monitor.rows.sampling import DaySample, Sampler
from monitor.store.rows import BlockHeader, RowTables, decode_text


def split_rows(source: RowTables, targets: list[RowTables], by_unit: bool) -> None:
    """Copies one model's rows. `targets` has the shards in order, and `by_unit` says whether the join is by unit."""
    whole, headers = source.days(DaySample), source.headers()
    if not whole:
        return
    # Each shard goes on from the daemon's floors, with the counts of its own rows.
    sampler, samplers = Sampler(whole, budget=0, strata=0), [_emptied(whole) for _ in targets]
    placed: list[tuple[BlockHeader, Array, Ints]] = []  # each block of predictions, with its keys and their shards
    for header in sorted(headers, key=lambda header: header.stream != "predictions"):
        table = decode_text(source.read(header, header.columns))
        table = table.filter(sampler.keeps_rows(table))
        keys = table["key"].to_numpy()
        if header.stream == "predictions":
            shard = _shard_indexes(table, len(targets), by_unit)
            placed.append((header, keys, shard))
        else:
            shard = np.full(len(table), -1)
            for other, its_keys, its_shards in placed:
                if other.first < header.last + DAY and other.last >= header.first:
                    at = schema.first_positions(keys, its_keys)
                    shard[at >= 0] = its_shards[at[at >= 0]]
        for index, target in enumerate(targets):
            if len(own := table.filter(shard == index)):
                target.write(header.number, header.stream, header.day, own)
                if header.stream == "predictions":
                    samplers[index].count(own["ts"].to_numpy(), own["priority"].to_numpy())
    for target, own_sampler in zip(targets, samplers, strict=True):
        for number, day in own_sampler.days.items():
            target.save_day(number, day)


def _emptied(days: dict[int, DaySample]) -> Sampler:
    """Returns a sampler with the floors of these days and no counts. Its budget raises no floor."""
    empty = {number: DaySample(0, day.trimmed, day.floors, [0] * len(day.counts)) for number, day in days.items()}
    return Sampler(empty, budget=sum(day.kept for day in days.values()), strata=len(next(iter(days.values())).floors))


def _shard_indexes(predictions: pa.Table, shards: int, by_unit: bool) -> Ints:
    """Returns where `runtime.cluster.messages.split_by_shard` sends each of the predictions."""
    low_half = predictions["unit"].to_numpy() if by_unit else hash_ids(predictions["id"].to_pylist())[1]
    indexes: Ints = (low_half % np.uint64(shards)).astype(np.int64)
    return indexes
