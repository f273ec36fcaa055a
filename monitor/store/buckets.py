"""Stores a model's buckets, which are its aggregates by time, at several resolutions.

A commit only appends its deltas to a log. `windows.buckets` later adds the log to the buckets in one go. Adding to a
bucket appends a row, called a *part*, so that a late label does not rewrite the whole bucket.

Times are the buckets' start times. In a range, `start` is inclusive and `end` is exclusive.
"""

from collections.abc import Callable, Iterable, Iterator

import sqlalchemy as sql

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Bools
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.blocks import pack_cells, pack_deltas, unpack_cells, unpack_deltas
from monitor.store.database import Database
from monitor.store.schema import buckets, changes, fits, index_runs, journal

MAX_PARTS = 8
"""A bucket that reaches this many parts is rewritten as one."""
TOTAL = 0
"""The resolution under which the total is stored, as a single bucket that starts at 0."""


class BucketStore:
    """The buckets and the delta log of one model, or of one experiment."""

    def __init__(self, database: Database, model: str) -> None:
        self._database = database
        self._owner = {"shard": database.shard, "model": model}
        self._in_range = sql.and_(
            buckets.c.shard == database.shard,
            buckets.c.model == model,
            buckets.c.width == sql.bindparam("of_resolution"),
            buckets.c.start >= sql.bindparam("low"),
            buckets.c.start < sql.bindparam("high"),
        )
        self._read_overall = sql.select(buckets.c.overall).where(self._in_range)
        self._read_all = self._read_overall.add_columns(buckets.c.segments)
        self._latest: dict[int, int] = {}  # by resolution: no part starts after this

    def read(self, resolution: int, start: int, end: int, segments: bool) -> list[Cells]:
        """Returns the parts of the buckets in a range. They include the segments' cells only if `segments` is true."""
        # Most reads are of the newest buckets, whose cells are all still in the log.
        if start > self._latest_start(resolution):
            return []
        rows = self._database.connection.execute(
            self._read_all if segments else self._read_overall, _range(resolution, start, end)
        )
        return [unpack_cells(block) for row in rows.all() for block in row]

    def iter_overall(self, resolution: int, start: int = MIN_TIME, end: int = MAX_TIME) -> Iterator[tuple[int, Cells]]:
        """Yields the start and the cells of every part in a range, without the segments' cells."""
        if start > self._latest_start(resolution):
            return
        query = self._read_overall.add_columns(buckets.c.start)
        for block, bucket in self._database.connection.execute(query, _range(resolution, start, end)):
            yield bucket, unpack_cells(block)

    def add(self, resolution: int, deltas: CellDeltas) -> None:
        """Appends a part to each bucket that `deltas` touches. `deltas` must be sorted by start."""
        if not len(deltas):
            return
        self._insert(resolution, deltas.by_bucket())
        crowded = sql.select(buckets.c.start).where(self._in_range).group_by(buckets.c.start)
        crowded = crowded.having(sql.func.count() >= MAX_PARTS)
        touched = _range(resolution, int(deltas.starts[0]), int(deltas.starts[-1]) + 1)
        for start in self._database.connection.scalars(crowded, touched).all():
            merged = merge(self.read(resolution, start, start + 1, segments=True)).without_empty()
            self.delete(resolution, start, start + 1)
            self._insert(resolution, [(start, merged)])

    def delete(self, resolution: int, start: int, end: int) -> None:
        self._database.connection.execute(buckets.delete().where(self._in_range), _range(resolution, start, end))

    def remove_cells(self, resolution: int, start: int, end: int, is_removed: Callable[[Cells], Bools]) -> None:
        """Rewrites the buckets of a range without the cells that `is_removed` marks."""
        starts = sql.select(buckets.c.start).where(self._in_range).distinct()
        for bucket in self._database.connection.scalars(starts, _range(resolution, start, end)).all():
            cells = merge(self.read(resolution, bucket, bucket + 1, segments=True))
            if (gone := is_removed(cells)).any():
                self.delete(resolution, bucket, bucket + 1)
                if len(left := cells.where(~gone).without_empty()):
                    self._insert(resolution, [(bucket, left)])

    def read_log(self) -> list[CellDeltas]:
        """Returns the deltas that are committed and not yet in any part, oldest first."""
        query = sql.select(changes.c.block).filter_by(**self._owner).order_by(changes.c.id)
        return [unpack_deltas(block) for block in self._database.connection.scalars(query)]

    def append_to_log(self, deltas: CellDeltas) -> None:
        if self._database.durable and len(deltas):
            self._database.connection.execute(changes.insert(), self._owner | {"block": pack_deltas(deltas)})

    def clear_log(self) -> None:
        self._database.connection.execute(changes.delete().filter_by(**self._owner))

    def _latest_start(self, resolution: int) -> int:
        if resolution not in self._latest:
            query = sql.select(sql.func.max(buckets.c.start)).where(self._in_range)
            latest = self._database.connection.scalar(query, _range(resolution, MIN_TIME, MAX_TIME))
            self._latest[resolution] = MIN_TIME if latest is None else latest
        return self._latest[resolution]

    def _insert(self, resolution: int, parts: Iterable[tuple[int, Cells]]) -> None:
        self._latest.pop(resolution, None)
        rows = []
        for start, cells in parts:
            overall, segments = map(pack_cells, cells.split())
            rows.append({**self._owner, "width": resolution, "start": start, "overall": overall, "segments": segments})
        self._database.connection.execute(buckets.insert(), rows)


def read_total(store: BucketStore) -> Cells:
    """Returns the saved total of all traffic, without the segments' cells."""
    stored = store.read(TOTAL, start=0, end=1, segments=False)
    return merge([*stored, *(block.overall for block in store.read_log())]).without_empty()


def delete_owner(database: Database, owner: str) -> None:
    """Deletes the buckets, the delta log, the fits, the journal and the index of a model or an experiment."""
    for table in (buckets, changes, fits, journal, index_runs):
        database.connection.execute(table.delete().filter_by(shard=database.shard, model=owner))
    database.index_folder.needs_sweep = True


def _range(resolution: int, start: int, end: int) -> dict[str, int]:
    return {"of_resolution": resolution, "low": start, "high": end}
