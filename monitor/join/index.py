"""Records of one kind: the journal, and the index over it.

Arrays in mapped scratch files, which keeps them off the heap.

Finding records by id: immutable runs, each with its ids' hashes in order. The journal can rebuild them.
"""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from monitor.core.arrays import Array, Ints, expand, run_starts, stack
from monitor.store.database import Database
from monitor.store.journal import Journal

SPILL_BYTES = 8 << 20
"""A run this large moves from the heap to mapped scratch files."""
SEAL_BYTES = 64 << 20
"""Such runs become one when they are this large together. It is merged no further, so that it expires in time."""
_POSITION = np.uint64((1 << 24) - 1)
_RECORDS_PER_FILTER_WORD = 6


def mapped(parts: Iterable[Array], dtype: np.dtype, folder: Path) -> Array:
    # The file has no name, so it goes with its mapping, even if the process is killed.
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(part.view(np.uint8).data for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r"))


def bounds(records: Array) -> Array:
    """Two records, with the least and the most of each byte."""
    octets = records.view(np.uint8).reshape(len(records), -1)
    return np.concatenate([octets.min(axis=0), octets.max(axis=0)]).view(records.dtype)


class SpillFile:
    """Records without the bytes that all of them share, such as their version and the high end of their times."""

    def __init__(self, parts: Iterable[Array], extremes: Array, folder: Path) -> None:
        """`extremes` are the `bounds` of all the parts."""
        self.bounds = extremes
        least, most = extremes.view(np.uint8).reshape(2, -1)
        kept = least != most
        kept[0] = True
        stretches = np.flatnonzero(np.diff(kept, prepend=0, append=0)).reshape(-1, 2).tolist()
        names, formats = [f"at{start}" for start, _ in stretches], [f"V{end - start}" for start, end in stretches]
        offsets = [start for start, _ in stretches]
        narrow = np.dtype({"names": names, "formats": formats})
        self._wide = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": extremes.itemsize})
        self._stored = mapped((part.view(self._wide).astype(narrow) for part in parts), narrow, folder)

    def take(self, at: Ints) -> Array:
        records = self.bounds[:1].repeat(len(at))
        records.view(self._wide)[:] = self._stored.take(at)
        return records


class Keys(NamedTuple):
    """The distinct ids of some records, in order of `hi`. An id's position here is its *entry*."""

    hi: Array
    lo: Array

    @classmethod
    def of(cls, records: Array) -> tuple["Keys", Ints]:
        """Also each record's entry."""
        hi, lo = records["hi"], records["lo"]
        order = np.argsort(hi)
        first = run_starts(hi[order])
        if (first != run_starts(hi[order], lo[order])).any():
            order = np.lexsort((lo, hi))
            first = run_starts(hi[order], lo[order])
        entry = np.empty(len(order), np.int64)
        entry[order] = np.cumsum(first) - 1
        return cls(hi[order[first]], lo[order[first]]), entry


def _marks(hi: Array) -> Array:
    """Each hash's three bits in its word of a blocked Bloom filter (Putze, Sanders and Singler, 2007)."""
    first, second, third = (np.uint64(1) << (hi >> np.uint64(shift) & np.uint64(63)) for shift in (24, 30, 36))
    marks: Array = first | second | third
    return marks


@dataclass(frozen=True)
class _Run:
    records: Array | SpillFile  # as they came
    order: Array  # sorted: each record's `hi`, with its position in place of the low bits
    present: Array  # the filter, which spares nearly all searches for ids that are not here
    shift: np.uint64
    expires: int

    @classmethod
    def of(cls, records: Array | SpillFile, hi: Array, expires: int, scratch: Path) -> "_Run":
        order = hi & ~_POSITION | np.arange(len(hi), dtype=np.uint64)
        order.sort()
        bits = max((len(order) // _RECORDS_PER_FILTER_WORD).bit_length(), 1)
        shift, present = np.uint64(64 - bits), np.zeros(1 << bits, np.uint64)
        np.bitwise_or.at(present, (order >> shift).view(np.int64), _marks(order))
        order = mapped([order], order.dtype, scratch) if isinstance(records, SpillFile) else order
        return cls(records, order, present, shift, expires)

    def find(self, hi: Array, marks: Array) -> tuple[Ints, Array] | None:
        maybe = np.flatnonzero(self.present.take((hi >> self.shift).view(np.int64)) & marks == marks)
        if not len(maybe):
            return None
        high, start = hi[maybe] | _POSITION, self.order.searchsorted(hi[maybe] & ~_POSITION)
        # Nearly every id has one record or none, which a look at the next two tells without a second search.
        end = np.minimum(start + (self.order.take(start, mode="clip") <= high), len(self.order))
        more = self.order.take(end, mode="clip") <= high
        end[more] = self.order.searchsorted(high[more], side="right")
        owner, at = expand(start, end)
        return (maybe[owner], self.records.take((self.order[at] & _POSITION).view(np.int64))) if len(at) else None


class Index:
    def __init__(self, dtype: np.dtype, scratch: Path) -> None:
        self._dtype = dtype
        self._scratch = scratch
        self._sealed: list[_Run] = []
        self._spilled: list[_Run] = []
        self._fresh: list[_Run] = []

    def find(self, keys: Keys, clock: int) -> tuple[Ints, Array]:
        """Every record of these ids that has not expired, with its entry."""
        marks = _marks(keys.hi)
        hits = [hit for run in (*self._sealed, *self._spilled, *self._fresh) if (hit := run.find(keys.hi, marks))]
        if not hits:
            return np.empty(0, np.int64), np.empty(0, self._dtype)
        entries, found = zip(*hits, strict=True)
        entry, records = np.concatenate(entries), stack(found)
        wanted = (records["hi"] == keys.hi[entry]) & (records["lo"] == keys.lo[entry]) & (records["expires"] > clock)
        return entry[wanted], records.compress(wanted)

    def add(self, records: Array, clock: int) -> None:
        parts, size = [records], len(records)
        while self._fresh and len(self._fresh[-1].order) <= 2 * size:
            parts.insert(0, cast(Array, self._fresh.pop().records))
            size += len(parts[0])
        records = _unexpired(stack(parts), clock)
        if records.nbytes >= SPILL_BYTES:
            self._spilled.append(self._shelved([records], bounds(records)))
        elif len(records):
            self._fresh.append(_Run.of(records, records["hi"], int(records["expires"].max()), self._scratch))
        if sum(len(run.order) for run in self._spilled) * self._dtype.itemsize >= SEAL_BYTES:
            self._seal()

    def expire(self, clock: int) -> None:
        for runs in (self._sealed, self._spilled, self._fresh):
            runs[:] = [run for run in runs if run.expires > clock]

    def _seal(self) -> None:
        """One part at a time is on the heap."""
        extremes = bounds(stack([cast(SpillFile, run.records).bounds for run in self._spilled]))
        parts = (run.records.take(np.arange(len(run.order))) for run in self._spilled)
        self._sealed.append(self._shelved(parts, extremes))
        self._spilled.clear()

    def _shelved(self, parts: Iterable[Array], extremes: Array) -> _Run:
        hashes, expiries = [], []

        def noted() -> Iterator[Array]:
            for part in parts:
                hashes.append(part["hi"].copy())
                expiries.append(int(part["expires"].max()))
                yield part

        shelf = SpillFile(noted(), extremes, self._scratch)
        return _Run.of(shelf, np.concatenate(hashes), max(expiries), self._scratch)


def _unexpired(records: Array, clock: int) -> Array:
    alive = records["expires"] > clock
    return records if alive.all() else records.compress(alive)


class KeyedStore:
    def __init__(self, database: Database, owner: str, kind: str, dtype: np.dtype) -> None:
        self.journal = Journal(database, owner, kind, dtype)
        self.index = Index(dtype, database.folder)

    def add(self, records: Array, clock: int) -> None:
        if len(records):
            self.journal.append(records)
            self.index.add(records, clock)
