"""Stores the requests and responses that wait for the other half of their call, in small compressed blocks.

A request holds raw features, so a half is deleted in the very commit in which its wait ends. The rest of its block is
written again. A commit takes at most two statements for a model, however many halves have come and gone.
"""

from collections.abc import Collection, Iterator, Mapping

import msgspec
import numpy as np
import sqlalchemy as sql

from monitor.store.blocks import pack_bytes, unpack_bytes
from monitor.store.database import Database
from monitor.store.schema import halves

MAX_BLOCK_ENTRIES, MAX_BLOCK_BYTES = 128, 128 << 10
"""A block is closed once it has reached either size."""
_READ_AT_ONCE = 32
_decode_block = msgspec.msgpack.Decoder(dict[int, bytes]).decode


class HalfBlocks:
    """One model's entries, each of which is some bytes under a number. `read` must come before any `write`."""

    def __init__(self, database: Database, model: str) -> None:
        self._database, self._model = database, model
        self._members: dict[int, list[int]] = {}
        self._block_of: dict[int, int] = {}
        self._last_number = 0

    def read(self) -> Iterator[bytes]:
        query = sql.select(halves.c.number, halves.c.body).filter_by(model=self._model).order_by(halves.c.number)
        for number, body in self._database.connection.execute(query.execution_options(yield_per=_READ_AT_ONCE)):
            entries = _decode_block(unpack_bytes(body).data)
            self._note_block(number, entries)
            yield from entries.values()

    def beside(self, removed: Collection[int]) -> list[int]:
        """Returns the entries that share a block with a removed entry. The next `write` must add them again."""
        blocks = sorted({self._block_of[name] for name in removed})
        return [name for number in blocks for name in self._members[number] if name not in removed]

    def write(self, added: Mapping[int, bytes], removed: Collection[int]) -> None:
        """Deletes the blocks of the `removed` entries, and stores the `added` ones. The database's commit follows."""
        connection = self._database.connection
        if obsolete := {self._block_of[name] for name in removed}:
            removal = halves.delete().filter_by(model=self._model, number=sql.bindparam("block"))
            connection.execute(removal, [{"block": number} for number in obsolete])
            for number in obsolete:
                for name in self._members.pop(number):
                    del self._block_of[name]
        rows = []
        for entries in _in_blocks(added):
            self._note_block(self._last_number + 1, entries)
            body = pack_bytes(np.frombuffer(msgspec.msgpack.encode(entries), np.uint8))
            rows.append({"model": self._model, "number": self._last_number, "body": body})
        if rows:
            connection.execute(halves.insert(), rows)

    def _note_block(self, number: int, names: Collection[int]) -> None:
        self._members[number], self._last_number = list(names), number
        self._block_of |= dict.fromkeys(names, number)


def _in_blocks(entries: Mapping[int, bytes]) -> Iterator[dict[int, bytes]]:
    block, size = dict[int, bytes](), 0
    for name, entry in entries.items():
        block[name], size = entry, size + len(entry)
        if len(block) >= MAX_BLOCK_ENTRIES or size >= MAX_BLOCK_BYTES:
            yield block
            block, size = {}, 0
    if block:
        yield block


def models_with_halves(database: Database) -> list[str]:
    return list(database.connection.scalars(sql.select(halves.c.model).distinct().order_by(halves.c.model)))
