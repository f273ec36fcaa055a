"""Stores the records that the join remembers, from which any part of its index can be built again.

Each commit appends its records as one compressed block. A block is deleted whole once its last record has expired.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import sqlalchemy as sql

from monitor.core.arrays import Array, Bools, conform, stack
from monitor.store.blocks import pack_records, unpack_records
from monitor.store.columns import CorruptState
from monitor.store.database import Database
from monitor.store.schema import journal

SMALL_BLOCK_RECORDS = 4096
"""A block with fewer records is small. Slow traffic writes a block for each event, so small blocks are merged."""
MAX_SMALL_BLOCKS = 64
"""The small blocks are merged into the next block once there are this many."""
BLOCK_BATCH_SIZE = 32
"""The number of blocks to fetch at a time, which bounds the memory of a read."""

Blocks = dict[int, int]
"""Some of a journal's blocks: the time at which each one expires, by its id."""


class Journal:
    """One model's records of one `kind`. `dtype` must have the field `expires`."""

    def __init__(self, database: Database, model: str, kind: str, dtype: np.dtype) -> None:
        self._database = database
        self.owner = {"shard": database.shard, "model": model, "kind": kind}
        self.dtype = dtype
        self._unsaved: list[Array] = []
        small = sql.select(journal.c.id).filter_by(**self.owner).where(journal.c.size < SMALL_BLOCK_RECORDS)
        self._small = set(database.connection.scalars(small))
        expired = journal.delete().filter_by(**self.owner).where(journal.c.expires <= sql.bindparam("clock"))
        self._expire, self._insert = expired.returning(journal.c.id), journal.insert().returning(journal.c.id)

    def read(self) -> Iterator[Array]:
        """Yields the blocks in order of expiry. Records that were stored with fewer fields are padded with zeros."""
        query = sql.select(journal.c.block).filter_by(**self.owner).order_by(journal.c.expires)
        for block in self._database.connection.scalars(query.execution_options(yield_per=BLOCK_BATCH_SIZE)):
            yield conform(unpack_records(block), self.dtype)

    def blocks(self) -> Blocks:
        """Lists the saved blocks in order of expiry, without reading them."""
        query = sql.select(journal.c.id, journal.c.expires).filter_by(**self.owner)
        return dict(self._database.connection.execute(query.order_by(journal.c.expires, journal.c.id)).all())

    def read_blocks(self, ids: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Yields these blocks, in this order, each with its id. The caller may write between them."""
        wanted = list(ids)
        for at in range(0, len(wanted), BLOCK_BATCH_SIZE):
            batch = wanted[at : at + BLOCK_BATCH_SIZE]
            query = sql.select(journal.c.id, journal.c.block).where(journal.c.id.in_(batch))
            found = dict(self._database.connection.execute(query).all())
            if len(found) < len(batch):
                raise CorruptState("a block of the journal is missing")
            yield from ((block, conform(unpack_records(found[block]), self.dtype)) for block in batch)

    def keep_apart(self, ids: Iterable[int]) -> None:
        """Keeps these blocks from being merged, however small they are."""
        self._small.difference_update(ids)

    def append(self, records: Array) -> None:
        """Keeps records in memory for the next `save`."""
        if self._database.durable:
            self._unsaved.append(records)

    def rewrite(self, change: Callable[[Array], Array]) -> None:
        """Replaces each saved block with what `change` returns for it. To leave a block alone, return that object."""
        connection = self._database.connection
        for block_id in connection.scalars(sql.select(journal.c.id).filter_by(**self.owner)).all():
            is_block = journal.c.id == block_id
            if (block := connection.scalar(sql.select(journal.c.block).where(is_block))) is None:
                continue
            old = conform(unpack_records(block), self.dtype)
            if not len(new := change(old)):
                connection.execute(journal.delete().where(is_block))
            elif new is not old:
                connection.execute(journal.update().where(is_block), {"size": len(new), "block": pack_records(new)})

    def remove(self, is_removed: Callable[[Array], Bools]) -> None:
        """Removes the saved records that `is_removed` marks."""
        self.rewrite(lambda records: records.compress(~gone) if (gone := is_removed(records)).any() else records)

    def take(self) -> list[Array]:
        """Deletes the saved blocks and returns them, in one step, so that no other writer's block is lost."""
        removal = journal.delete().filter_by(**self.owner).returning(journal.c.block)
        self._small.clear()
        return [conform(unpack_records(block), self.dtype) for block in self._database.connection.scalars(removal)]

    def clear(self) -> None:
        self._database.connection.execute(journal.delete().filter_by(**self.owner))
        self._small.clear()
        self._unsaved.clear()

    def save(self, clock: int, merge: bool = False) -> tuple[set[int], Blocks]:
        """Writes the appended records, and deletes the blocks that have expired at or before the model's `clock`.

        With `merge`, the small blocks are merged however few they are. Returns the ids of the blocks that were deleted,
        and the block that was written, if any. That block may have the id of a deleted one.
        """
        connection = self._database.connection
        deleted = set(connection.scalars(self._expire, {"clock": clock}))
        self._small -= deleted
        if not self._unsaved:
            return deleted, {}
        if len(self._small) >= (1 if merge else MAX_SMALL_BLOCKS):
            removal = journal.delete().where(journal.c.id.in_(self._small)).returning(journal.c.block)
            self._unsaved += [conform(unpack_records(block), self.dtype) for block in connection.scalars(removal)]
            deleted, self._small = deleted | self._small, set()
        records = stack(self._unsaved)
        self._unsaved.clear()
        if (is_expired := records["expires"] <= clock).any():
            records = records.compress(~is_expired)
        if not len(records):
            return deleted, {}
        expires = int(records["expires"].max())
        row = {"size": len(records), "expires": expires, "block": pack_records(records)}
        block_id = connection.execute(self._insert, self.owner | row).scalar_one()
        if len(records) < SMALL_BLOCK_RECORDS:
            self._small.add(block_id)
        return deleted, {block_id: expires}
