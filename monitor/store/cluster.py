"""Stores what a cluster's workers share through PostgreSQL: metadata, shard ownership, and the shards' outputs.

A shard's *output* is the result of its join, as bytes. A shard commits each output together with its new watermark. The
evaluator takes an output once every shard has reached that watermark. Watermarks are times of arrival.
"""

from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sql

from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.database import Database
from monitor.store.schema import cluster_metadata, shard_outputs, shards

OUTPUT_BATCH_SIZE = 2000
MAX_BATCH_BYTES = 16 << 20
_ADVANCE = shards.update().where(shards.c.shard == sql.bindparam("number"), shards.c.owner == sql.bindparam("token"))


class ClusterMetadata(NamedTuple):
    id: str  # distinguishes this cluster's Kafka messages and offsets from an earlier cluster's
    shards: int
    names: str  # the consumer group and the cluster's topic; empty until a worker has registered
    wanted: str  # the fingerprint of the newest settings
    prepared: str  # the fingerprint of the settings for which an evaluator has stored the codebooks
    revision: int  # the revision of the codebooks, which change only while this row is locked
    evaluator: str  # the evaluator's HTTP address


class Fenced(Exception):
    """Another worker has claimed the shard, so this worker may no longer commit to it."""


def create_cluster(database: Database, count: int) -> None:
    """Adds the metadata row and `count` unowned shards."""
    metadata = ClusterMetadata(uuid4().hex, shards=count, names="", wanted="", prepared="", revision=0, evaluator="")
    database.connection.execute(cluster_metadata.insert(), metadata._asdict())
    database.connection.execute(
        shards.insert(), [{"shard": n, "owner": "", "until": MIN_TIME} for n in range(1, count + 1)]
    )


def is_cluster(database: Database) -> bool:
    return database.connection.scalar(sql.select(cluster_metadata.c.id)) is not None


def read_metadata(database: Database, lock: bool = False) -> ClusterMetadata:
    """Returns the cluster's metadata. With `lock`, the row stays locked until the transaction ends."""
    query = cluster_metadata.select()
    return ClusterMetadata(*database.connection.execute(query.with_for_update() if lock else query).one())


def update_metadata(database: Database, **values: Any) -> None:
    database.connection.execute(cluster_metadata.update().values(values))


def claim_shard(database: Database, owner: str) -> int:
    """Makes `owner` the owner of the database's shard, and returns the shard's watermark.

    The claim waits for a commit that is under way. After that, the previous owner cannot commit again.
    """
    claim = shards.update().filter_by(shard=database.shard).values(owner=owner).returning(shards.c.until)
    return int(database.connection.execute(claim).scalar_one())


def advance_shard(database: Database, owner: str, watermark: int) -> None:
    """Sets the shard's watermark, or raises `Fenced`. It must come first in each of a shard's transactions."""
    if not database.connection.execute(
        _ADVANCE, {"number": database.shard, "token": owner, "until": watermark}
    ).rowcount:
        raise Fenced(f"shard {database.shard} has another owner")


def fence_shards(database: Database) -> None:
    """Takes every shard from its owner. No shard commits until this transaction ends, and each is then loaded again.

    The shards are locked in ascending order, as a worker locks its own, so the two cannot deadlock.
    """
    for shard in shard_watermarks(database):
        claim_shard(database.for_shard(shard), owner="")


def shard_watermarks(database: Database) -> dict[int, int]:
    """Returns each shard's watermark, in order of the shards. A single daemon has no shards."""
    return {row.shard: row.until for row in database.connection.execute(shards.select().order_by(shards.c.shard))}


def min_shard_watermark(database: Database) -> int:
    """Returns the lowest of the shards' watermarks."""
    return int(database.connection.execute(sql.select(sql.func.min(shards.c.until))).scalar_one())


def add_shard_output(database: Database, body: bytes, first_arrival: int = MAX_TIME, watermark: int = MIN_TIME) -> None:
    """Queues an output for the evaluator.

    Until the evaluator takes the output, the evaluator's watermark cannot pass `first_arrival`. The output can be taken
    once every shard has reached `watermark`. By default it holds nothing back, and can be taken at once.
    """
    database.connection.execute(shard_outputs.insert(), {"first": first_arrival, "reach": watermark, "body": body})


def take_shard_outputs(database: Database, also_early: bool = False) -> tuple[list[bytes], int]:
    """Removes the outputs that are ready, up to a batch. Returns them in order, with the evaluator's watermark.

    Every event that arrived before that watermark is in these outputs or in earlier ones. With `also_early`, an
    output need not wait for the slowest shard.
    """
    connection = database.connection
    # The watermarks are read first, since an output is committed together with the watermark that covers its events.
    slowest = min_shard_watermark(database)
    due = sql.select(shard_outputs.c.id, sql.func.length(shard_outputs.c.body))
    due = due.where(shard_outputs.c.reach <= (MAX_TIME if also_early else slowest))
    sizes = connection.execute(due.order_by(shard_outputs.c.id).limit(OUTPUT_BATCH_SIZE)).all()
    running_total = accumulate((size for _, size in sizes), initial=0)
    bodies = _remove(
        database,
        [row[0] for row, bytes_before in zip(sizes, running_total, strict=False) if bytes_before < MAX_BATCH_BYTES],
    )
    first_unmerged = connection.scalar(sql.select(sql.func.min(shard_outputs.c.first)))
    return bodies, slowest if first_unmerged is None else min(slowest, first_unmerged)


def has_shard_outputs(database: Database) -> bool:
    return database.connection.scalar(sql.select(shard_outputs.c.id).limit(1)) is not None


def _remove(database: Database, ids: Collection[int]) -> list[bytes]:
    removal = (
        shard_outputs.delete().where(shard_outputs.c.id.in_(ids)).returning(shard_outputs.c.id, shard_outputs.c.body)
    )
    return [row.body for row in sorted(database.connection.execute(removal), key=lambda row: row.id)] if ids else []
