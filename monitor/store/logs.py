"""Stores the daemon's lists: recent rejects, ended alerts and notifications, the outbox, and the Kafka offsets."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Generic, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sql

from monitor.store.database import Database
from monitor.store.schema import offsets, outbox

T = TypeVar("T")
Offsets = dict[tuple[str, int], int]
"""The offset of the next record to read, by topic and partition."""


class CappedLog(Generic[T]):
    """The latest `limit` entries of a table, or all of them without a limit. `entries` has them oldest first."""

    def __init__(self, database: Database, table: sql.Table, kind: type[T], limit: int | None) -> None:
        self._connection = database.connection
        self._table = table
        bodies = self._connection.scalars(sql.select(table.c.body).order_by(table.c.id))
        self.entries = deque((msgspec.json.decode(body, type=kind) for body in bodies), limit)

    def copy(self) -> "CappedLog[T]":
        """Returns a log for reading, which keeps the present entries."""
        copied = copy(self)
        copied.entries = self.entries.copy()
        return copied

    def extend(self, added: Sequence[T]) -> None:
        if not added:
            return
        table, limit = self._table, self.entries.maxlen
        added = added[-(limit or 0) :]
        self.entries.extend(added)
        self._connection.execute(table.insert(), [{"body": msgspec.json.encode(entry)} for entry in added])
        if limit:
            # PostgreSQL's serial numbers have gaps, so the oldest id to keep cannot be found by subtraction.
            too_old = sql.select(table.c.id).order_by(table.c.id.desc()).offset(limit).limit(1).scalar_subquery()
            self._connection.execute(table.delete().where(table.c.id <= too_old))

    def revise(self, change: Callable[[T], T]) -> None:
        """Replaces each entry with what `change` returns for it."""
        if (revised := [*map(change, self.entries)]) != [*self.entries]:
            self._connection.execute(self._table.delete())
            self.entries.clear()
            self.extend(revised)


class OutboxEntry(NamedTuple):
    """A notification that is waiting for delivery. `body` is its JSON."""

    id: int
    receiver: str
    body: bytes


def add_to_outbox(database: Database, receiver: str, body: bytes) -> None:
    database.connection.execute(outbox.insert().values(receiver=receiver, body=body))


def read_outbox(database: Database, after: int = 0) -> list[OutboxEntry]:
    """Returns the entries whose id is above `after`, oldest first."""
    rows = database.connection.execute(outbox.select().where(outbox.c.id > after).order_by(outbox.c.id))
    return [OutboxEntry(*row) for row in rows]


def replace_in_outbox(database: Database, entry_id: int, body: bytes) -> None:
    database.connection.execute(outbox.update().where(outbox.c.id == entry_id).values(body=body))


def remove_from_outbox(database: Database, ids: Iterable[int]) -> None:
    """Removes entries one by one, since there may be more ids than a statement can have parameters."""
    removal = outbox.delete().where(outbox.c.id == sql.bindparam("entry"))
    database.connection.execute(removal, [{"entry": entry_id} for entry_id in ids])


def read_offsets(database: Database) -> Offsets:
    return {(row.topic, row.partition): row.position for row in database.connection.execute(offsets.select())}


def remove_offsets(database: Database, partitions: Collection[tuple[str, int]]) -> None:
    if partitions:
        chosen = sql.tuple_(offsets.c.topic, offsets.c.partition).in_(list(partitions))
        database.connection.execute(offsets.delete().where(chosen))


def write_offsets(database: Database, positions: Mapping[tuple[str, int], int]) -> None:
    if positions:
        rows = [
            {"topic": topic, "partition": number, "position": offset} for (topic, number), offset in positions.items()
        ]
        remove_offsets(database, positions)
        database.connection.execute(offsets.insert(), rows)
