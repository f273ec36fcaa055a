"""What a cluster's workers tell each other through the database."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sql

from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.database import Database
from monitor.store.schema import charter, digests, shards

DIGEST_BATCH_SIZE = 2000
MAX_BATCH_BYTES = 16 << 20
_ADVANCE = shards.update().where(shards.c.shard == sql.bindparam("number"), shards.c.owner == sql.bindparam("token"))


class ClusterMetadata(NamedTuple):
    id: str  # tells this cluster's messages and offsets from those of an earlier one
    shards: int
    names: str  # of its consumer group and its topic; empty until a worker has enlisted
    wanted: str  # the fingerprint of the newest settings
    prepared: str  # and of those that an evaluator has stored the codebooks for
    revision: int  # of the codebooks, which change only while this row is locked
    evaluator: str  # its address


class Fenced(Exception):
    """Another worker has claimed the shard."""


def create_cluster(database: Database, count: int) -> None:
    database.connection.execute(charter.insert(), ClusterMetadata(uuid4().hex, count, "", "", "", 0, "")._asdict())
    database.connection.execute(
        shards.insert(), [{"shard": n, "owner": "", "until": MIN_TIME} for n in range(1, count + 1)]
    )


def is_cluster(database: Database) -> bool:
    return database.connection.scalar(sql.select(charter.c.id)) is not None


def read_metadata(database: Database, lock: bool = False) -> ClusterMetadata:
    query = charter.select()
    return ClusterMetadata(*database.connection.execute(query.with_for_update() if lock else query).one())


def update_metadata(database: Database, **values: Any) -> None:
    database.connection.execute(charter.update().values(values))


def claim_shard(database: Database, owner: str) -> int:
    """Returns its clock. It waits for a commit under way, after which the former owner can make no other."""
    claim = shards.update().filter_by(shard=database.shard).values(owner=owner).returning(shards.c.until)
    return int(database.connection.execute(claim).scalar_one())


def advance_shard(database: Database, owner: str, until: int) -> None:
    """Comes first in each of a shard's transactions. Raises Fenced."""
    if not database.connection.execute(_ADVANCE, {"number": database.shard, "token": owner, "until": until}).rowcount:
        raise Fenced(f"shard {database.shard} has another owner")


def slowest_clock(database: Database) -> int:
    return int(database.connection.execute(sql.select(sql.func.min(shards.c.until))).scalar_one())


def add_digest(database: Database, body: bytes, first: int = MAX_TIME, reach: int = MIN_TIME) -> None:
    """None of its events that the clock must wait for arrived before `first`, and it took its shard's to `reach`."""
    database.connection.execute(digests.insert(), {"first": first, "reach": reach, "body": body})


def take_digests(database: Database) -> tuple[list[bytes], int]:
    """Those that the slowest shard has passed, and the time before which no event is still to come."""
    connection = database.connection
    # The clocks are read first, since a digest is committed with the clock that passes its events.
    slowest = slowest_clock(database)
    due = sql.select(digests.c.id, sql.func.length(digests.c.body)).where(digests.c.reach <= slowest)
    found = connection.execute(due.order_by(digests.c.id).limit(DIGEST_BATCH_SIZE)).all()
    before = accumulate((size for _, size in found), initial=0)
    bodies = _remove(database, [row[0] for row, taken in zip(found, before, strict=False) if taken < MAX_BATCH_BYTES])
    left = connection.scalar(sql.select(sql.func.min(digests.c.first)))
    return bodies, slowest if left is None else min(slowest, left)


def _remove(database: Database, ids: Collection[int]) -> list[bytes]:
    removal = digests.delete().where(digests.c.id.in_(ids)).returning(digests.c.id, digests.c.body)
    return [row.body for row in sorted(database.connection.execute(removal), key=lambda row: row.id)] if ids else []
