"""Pairs the KServe halves in files and samples, which come in any order: all the requests first, or sorted by id.

The halves are put aside on disk until everything has been read. They are then paired in order of time, with the waits
and the limits of a daemon. So memory does not grow with the files, and a replay pairs what the daemon would have.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import msgspec

from monitor.config.model import ModelSettings
from monitor.core.times import MAX_TIME
from monitor.ingest.batch import Batch, Records
from monitor.ingest.decoder import Decoder
from monitor.ingest.kserve.halves import HalfCounts, HalfMessage
from monitor.ingest.kserve.pairing import Pairing, Piece

BATCH_HALVES, BATCH_BYTES = 8192, 16 << 20
"""Halves are paired and decoded this many at a time, or fewer if they have this many bytes."""
_decode_half = msgspec.msgpack.Decoder(HalfMessage).decode


class SortedPairing:
    """Takes records with `split`, and then gives their calls with `finish`. `decoder` is that of all the `models`."""

    def __init__(self, models: Mapping[str, ModelSettings], decoder: Decoder) -> None:
        self._pairing = Pairing(models, decoder)
        self._database: sqlite3.Connection | None = None

    @property
    def counts(self) -> dict[str, HalfCounts]:
        """What has become of each KServe model's halves."""
        return {name: replace(halves.counts) for name, halves in self._pairing.halves.items()}

    def split(self, records: Records) -> list[Piece]:
        """Put the records' halves aside, and return the rest."""
        pieces, halves = self._pairing.split(records)
        if halves:
            if not self._database:
                # A database without a name is a temporary file, which is gone when the process ends.
                self._database = sqlite3.connect("")
                self._database.execute("CREATE TABLE halves (time, key, body)")
            rows = ((half.arrival, half.key >> 1, msgspec.msgpack.encode(half)) for half in halves)
            self._database.executemany("INSERT INTO halves VALUES (?, ?, ?)", rows)
        return pieces

    def finish(self) -> Iterator[tuple[list[Piece], Batch]]:
        """Yield the calls in batches, each with the statuses of its requests and repeats. The last ends every wait."""
        pairing = self._pairing
        for halves in self._in_time_order():
            paired = pairing.pair(halves, moves_clock=True)
            yield pairing.pieces(paired.calls), paired.batch
        yield pairing.pieces({name: each.release_now(MAX_TIME) for name, each in pairing.halves.items()}), Batch()

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _in_time_order(self) -> Iterator[list[HalfMessage]]:
        """The key comes second in the order, so that halves without a time are next to each other."""
        if not self._database:
            return
        batch, size = [], 0
        with closing(self._database) as database:
            for (body,) in database.execute("SELECT body FROM halves ORDER BY time, key, rowid"):
                batch.append(_decode_half(body))
                size += len(body)
                if len(batch) >= BATCH_HALVES or size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        yield batch
