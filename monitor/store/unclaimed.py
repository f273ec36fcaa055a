"""Stores a small code for each Kafka record that no model took, by the record's offset.

A row holds the codes of BLOCK_SIZE consecutive offsets, compressed. A block in which every record found its model has
no row. Records go unclaimed through a `where` filter or an unknown model name, and take under a byte each.
A record that holds several events has a count of its unclaimed rows instead, under a name of its own for each reason.
"""

from collections.abc import Iterator

import numpy as np
import sqlalchemy as sql

from monitor.core.arrays import Array, Bools, Ints
from monitor.store.blocks import pack_bytes, unpack_bytes
from monitor.store.database import Database
from monitor.store.schema import unclaimed

BLOCK_SIZE = 8192
_KEY = ("topic", "partition", "block")
_BY_KEY = [unclaimed.c[name] == sql.bindparam(f"of_{name}") for name in _KEY]
_SELECT = sql.select(unclaimed.c.body).where(*_BY_KEY)
_DELETE = unclaimed.delete().where(*_BY_KEY)

_BlockKey = tuple[str, int, int]


class UnclaimedCodes:
    """Maps a topic, a partition and an offset to a code from 1 to 255. Any other record has the code 0.

    With the `dtype` `<u4`, the codes can be counts. One name of a topic must always be used with one `dtype`.
    """

    def __init__(self, database: Database, dtype: str = "u1") -> None:
        self._database = database
        self._dtype = dtype
        self._changed: dict[_BlockKey, Array] = {}

    def set(self, topic: str, partition: int, offsets: Ints, code: int | Ints) -> None:
        """Sets one code for all the offsets, or a code for each."""
        for key, chosen, places in _by_block(topic, partition, offsets):
            self._changed[key] = codes = self._read(key)
            codes[places] = code if isinstance(code, int) else code[chosen]

    def pop(self, topic: str, partition: int, offsets: Ints) -> Array:
        """Returns the codes of some distinct offsets, and sets them to 0."""
        found = np.zeros(len(offsets), self._dtype)
        for key, chosen, places in _by_block(topic, partition, offsets):
            codes = self._read(key)
            found[chosen] = codes[places]
            if found[chosen].any():
                codes[places], self._changed[key] = 0, codes
        return found

    def clear(self, topic: str, partition: int) -> None:
        self._changed = {key: codes for key, codes in self._changed.items() if key[:2] != (topic, partition)}
        self._database.connection.execute(unclaimed.delete().filter_by(topic=topic, partition=partition))

    def save(self, wall: int) -> None:
        """Writes the changed blocks. They become durable with the database's commit."""
        changed, self._changed = self._changed, {}
        if changed:
            self._database.connection.execute(_DELETE, [_parameters(key) for key in changed])
        if rows := [
            dict(zip(_KEY, key, strict=True), written=wall, body=pack_bytes(codes))
            for key, codes in changed.items()
            if codes.any()
        ]:
            self._database.connection.execute(unclaimed.insert(), rows)

    def expire(self, before: int) -> None:
        """Deletes the blocks that were last written before a wall-clock time."""
        self._database.connection.execute(unclaimed.delete().where(unclaimed.c.written < before))

    def _read(self, key: _BlockKey) -> Array:
        if key in self._changed:
            return self._changed[key]
        body = self._database.connection.scalar(_SELECT, _parameters(key))
        return np.zeros(BLOCK_SIZE, self._dtype) if body is None else unpack_bytes(body).view(self._dtype)


def _parameters(key: _BlockKey) -> dict[str, object]:
    return {f"of_{name}": value for name, value in zip(_KEY, key, strict=True)}


def _by_block(topic: str, partition: int, offsets: Ints) -> Iterator[tuple[_BlockKey, Bools, Ints]]:
    """Yields each block's key, which of the offsets are in that block, and their places in it."""
    blocks, places = np.divmod(offsets, BLOCK_SIZE)
    for block in np.unique(blocks).tolist():
        chosen = blocks == block
        yield (topic, partition, block), chosen, places[chosen]
