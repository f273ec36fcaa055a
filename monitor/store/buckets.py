"""A model's buckets on disk. Adding to a bucket appends a part, so that a late label does not rewrite it."""

from collections.abc import Iterable, Iterator

import sqlalchemy as sql

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.blocks import pack_cells, pack_deltas, unpack_cells, unpack_deltas
from monitor.store.database import Database
from monitor.store.schema import buckets, changes, journal

MAX_PARTS = 8


class BucketStore:
    def __init__(self, database: Database, model: str) -> None:
        self._database = database
        self._connection = database.connection
        self._owner = {"shard": database.shard, "model": model}
        self._in_range = sql.and_(
            buckets.c.shard == database.shard,
            buckets.c.model == model,
            buckets.c.width == sql.bindparam("of_width"),
            buckets.c.start >= sql.bindparam("low"),
            buckets.c.start < sql.bindparam("high"),
        )
        self._read_overall = sql.select(buckets.c.overall).where(self._in_range)
        self._read_all = self._read_overall.add_columns(buckets.c.segments)

    def read(self, width: int, start: int, end: int, segments: bool) -> list[Cells]:
        rows = self._connection.execute(self._read_all if segments else self._read_overall, _range(width, start, end))
        return [unpack_cells(block) for row in rows for block in row]

    def each(self, width: int) -> Iterator[tuple[int, Cells]]:
        """Every part of that width with its start, without the segments."""
        query = self._read_overall.add_columns(buckets.c.start)
        for block, start in self._connection.execute(query, _range(width, MIN_TIME, MAX_TIME)):
            yield start, unpack_cells(block)

    def add(self, width: int, added: CellDeltas) -> None:
        if not len(added):
            return
        self._insert(width, added.by_bucket())
        crowded = sql.select(buckets.c.start).where(self._in_range).group_by(buckets.c.start)
        crowded = crowded.having(sql.func.count() >= MAX_PARTS)
        touched = _range(width, int(added.starts[0]), int(added.starts[-1]) + 1)
        for start in self._connection.scalars(crowded, touched).all():
            whole = merge(self.read(width, start, start + 1, segments=True)).without_empty()
            self.delete(width, start, start + 1)
            self._insert(width, [(start, whole)])

    def delete(self, width: int, start: int, end: int) -> None:
        self._connection.execute(buckets.delete().where(self._in_range), _range(width, start, end))

    def logged_changes(self) -> list[CellDeltas]:
        """What was committed and is in no part yet."""
        query = sql.select(changes.c.block).filter_by(**self._owner).order_by(changes.c.id)
        return [unpack_deltas(block) for block in self._connection.scalars(query)]

    def log_changes(self, added: CellDeltas) -> None:
        if self._database.durable and len(added):
            self._connection.execute(changes.insert(), self._owner | {"block": pack_deltas(added)})

    def clear_log(self) -> None:
        self._connection.execute(changes.delete().filter_by(**self._owner))

    def _insert(self, width: int, parts: Iterable[tuple[int, Cells]]) -> None:
        rows = []
        for start, cells in parts:
            overall, segments = map(pack_cells, cells.split())
            rows.append({**self._owner, "width": width, "start": start, "overall": overall, "segments": segments})
        self._connection.execute(buckets.insert(), rows)


def forget(database: Database, owner: str) -> None:
    """Deletes its buckets and its journal."""
    for table in (buckets, changes, journal):
        database.connection.execute(table.delete().filter_by(shard=database.shard, model=owner))


def _range(width: int, start: int, end: int) -> dict[str, int]:
    return {"of_width": width, "low": start, "high": end}
