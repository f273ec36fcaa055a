"""Finds the join's records by id or by unit, a whole batch at a time.

The index is a small log-structured merge tree. Records are added as immutable *runs*, each with its ids' hashes in
sorted order and a Bloom filter. A run passes through three tiers:

1. *Fresh* runs are on the heap. Runs of similar size are merged.
2. A run of 8 MB is *spilled* to a memory-mapped scratch file.
3. Spilled runs are merged into one *sealed* run once they have 64 MB. A run is dropped once its records have expired.

The index is never stored. The journal has the same records, and rebuilds the index at each start.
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
SEAL_BYTES = 64 << 20
"""A sealed run is merged no further, so that it spans little time and expires soon after its records do."""
_POSITION_MASK = np.uint64((1 << 24) - 1)
"""Selects the low 24 bits of an entry in `_Run.hashes`. They are overwritten with the record's index in its run."""
_RECORDS_PER_FILTER_WORD = 6


class KeyFields(NamedTuple):
    """The record fields that hold the halves of the hash by which records are found. The high half is searched."""

    high: str
    low: str


BY_ID = KeyFields("id_hi", "id_lo")
BY_UNIT = KeyFields("id_lo", "id_lo")
"""In a join by unit, `id_lo` holds the unit's hash."""


class Keys(NamedTuple):
    """The distinct keys of some records, sorted by `id_hi`. A key's index in these arrays is its *key index*."""

    id_hi: Array
    id_lo: Array

    @classmethod
    def from_records(cls, records: Array, key: KeyFields = BY_ID) -> tuple["Keys", Ints]:
        """Returns the records' distinct keys, and the key index of each record."""
        high, low = records[key.high], records[key.low]
        order = np.argsort(high)
        is_first = run_starts(high[order])
        # Sorting by both halves is slower, and needed only if two ids share their high half.
        if (is_first != run_starts(high[order], low[order])).any():
            order = np.lexsort((low, high))
            is_first = run_starts(high[order], low[order])
        key_index = np.empty(len(order), np.int64)
        key_index[order] = np.cumsum(is_first) - 1
        return cls(high[order[is_first]], low[order[is_first]]), key_index


class KeyedStore:
    """Records of one kind, with the journal that stores them and the index that finds them.

    The index starts empty. The caller loads it from the journal.
    """

    def __init__(self, database: Database, owner: str, kind: str, dtype: np.dtype, key: KeyFields = BY_ID) -> None:
        self.journal = Journal(database, owner, kind, dtype)
        self.index = Index(dtype, database.folder, key)

    def add(self, records: Array, clock: int) -> None:
        if len(records):
            self.journal.append(records)
            self.index.add(records, clock)


class Index:
    """Records with the fields of `key` and with `expires`. A record has expired once `clock` reaches `expires`."""

    def __init__(self, dtype: np.dtype, scratch: Path, key: KeyFields = BY_ID) -> None:
        self._dtype = dtype
        self._key = key
        self._scratch = scratch
        self._sealed: list[_Run] = []
        self._spilled: list[_Run] = []
        self._fresh: list[_Run] = []

    def find(self, keys: Keys, clock: int) -> tuple[Ints, Array]:
        """Returns every unexpired record of these keys, as the key indexes and the records."""
        bits = _filter_bits(keys.id_hi)
        hits = [hit for run in (*self._sealed, *self._spilled, *self._fresh) if (hit := run.find(keys.id_hi, bits))]
        if not hits:
            return np.empty(0, np.int64), np.empty(0, self._dtype)
        key_indexes, candidates = zip(*hits, strict=True)
        key_index, records = np.concatenate(key_indexes), stack(candidates)
        high, low = self._key
        same_key = (records[high] == keys.id_hi[key_index]) & (records[low] == keys.id_lo[key_index])
        wanted = same_key & (records["expires"] > clock)
        return (key_index, records) if wanted.all() else (key_index[wanted], records.compress(wanted))

    def count(self, keys: Keys) -> Ints:
        """Returns how many records `find` would read for each key. Some of those may have expired."""
        bits, counts = _filter_bits(keys.id_hi), np.zeros(len(keys.id_hi), np.int64)
        for run in (*self._sealed, *self._spilled, *self._fresh):
            maybe, start, end = run.locate(keys.id_hi, bits)
            counts[maybe] += end - start
        return counts

    def add(self, records: Array, clock: int) -> None:
        """Adds the records as a new run, merged with the latest fresh runs that are at most twice as large."""
        parts, size = [records], len(records)
        while self._fresh and len(self._fresh[-1].hashes) <= 2 * size:
            parts.insert(0, cast(Array, self._fresh.pop().records))
            size += len(parts[0])
        records = _unexpired(stack(parts), clock)
        if records.nbytes >= SPILL_BYTES:
            self._spilled.append(self._spill([records], _byte_bounds(records)))
        elif len(records):
            expires = int(records["expires"].max())
            self._fresh.append(_Run.build(records, records[self._key.high], expires, self._scratch))
        if sum(len(run.hashes) for run in self._spilled) * self._dtype.itemsize >= SEAL_BYTES:
            self._seal()

    def expire(self, clock: int) -> None:
        """Drops the runs in which every record has expired."""
        for runs in (self._sealed, self._spilled, self._fresh):
            runs[:] = [run for run in runs if run.expires > clock]

    def _seal(self) -> None:
        """Merges the spilled runs into one, with only one of them on the heap at a time."""
        bounds = _byte_bounds(stack([cast(SpillFile, run.records).bounds for run in self._spilled]))
        parts = (run.records.take(np.arange(len(run.hashes))) for run in self._spilled)
        self._sealed.append(self._spill(parts, bounds))
        self._spilled.clear()

    def _spill(self, parts: Iterable[Array], bounds: Array) -> "_Run":
        """Writes the parts to a scratch file as one run. The parts are read only once."""
        hashes, expiries = [], []

        def collecting_keys() -> Iterator[Array]:
            for part in parts:
                hashes.append(part[self._key.high].copy())
                expiries.append(int(part["expires"].max()))
                yield part

        file = SpillFile(collecting_keys(), bounds, self._scratch)
        return _Run.build(file, np.concatenate(hashes), max(expiries), self._scratch)


def _unexpired(records: Array, clock: int) -> Array:
    is_alive = records["expires"] > clock
    return records if is_alive.all() else records.compress(is_alive)


class SpillFile:
    """Records in a memory-mapped scratch file, which keeps them off the heap.

    The file leaves out the bytes that all the records share, such as their version and the high end of their times.
    `bounds` must be the `_byte_bounds` of all the parts together.
    """

    def __init__(self, parts: Iterable[Array], bounds: Array, folder: Path) -> None:
        self.bounds = bounds
        least, most = bounds.view(np.uint8).reshape(2, -1)
        is_kept = least != most
        is_kept[0] = True  # Keep at least one byte, since a stored record cannot be empty.
        spans = np.flatnonzero(np.diff(is_kept, prepend=0, append=0)).reshape(-1, 2).tolist()
        names, formats = [f"at{start}" for start, _ in spans], [f"V{end - start}" for start, end in spans]
        offsets = [start for start, _ in spans]
        # Two layouts of the kept spans of bytes: packed together, and at their offsets in a whole record.
        packed = np.dtype({"names": names, "formats": formats})
        self._spread = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": bounds.itemsize})
        self._stored = _memory_mapped((part.view(self._spread).astype(packed) for part in parts), packed, folder)

    def take(self, positions: Ints) -> Array:
        """Returns the whole records at these positions."""
        records = self.bounds[:1].repeat(len(positions))
        records.view(self._spread)[:] = self._stored.take(positions)
        return records


def _byte_bounds(records: Array) -> Array:
    """Returns two records, with the minimum and the maximum of each byte."""
    octets = records.view(np.uint8).reshape(len(records), -1)
    return np.concatenate([octets.min(axis=0), octets.max(axis=0)]).view(records.dtype)


def _memory_mapped(parts: Iterable[Array], dtype: np.dtype, folder: Path) -> Array:
    """Writes the parts to a file and maps it. The file has no name, so it disappears even if the process is killed."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(part.view(np.uint8).data for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r"))


@dataclass(frozen=True)
class _Run:
    records: Array | SpillFile  # in the order in which they were added
    hashes: Array  # the high half of each record's key, with the record's index in place of the low bits, sorted
    bloom_filter: Array  # spares nearly all the searches for ids that are not in this run
    filter_shift: np.uint64  # shifts a hash down to the index of its word in the filter
    expires: int  # the latest expiry of any record

    @classmethod
    def build(cls, records: Array | SpillFile, id_hi: Array, expires: int, scratch: Path) -> "_Run":
        hashes = id_hi & ~_POSITION_MASK | np.arange(len(id_hi), dtype=np.uint64)
        hashes.sort()
        index_bits = max((len(hashes) // _RECORDS_PER_FILTER_WORD).bit_length(), 1)
        shift, bloom_filter = np.uint64(64 - index_bits), np.zeros(1 << index_bits, np.uint64)
        np.bitwise_or.at(bloom_filter, (hashes >> shift).view(np.int64), _filter_bits(hashes))
        if isinstance(records, SpillFile):
            hashes = _memory_mapped([hashes], hashes.dtype, scratch)
        return cls(records, hashes, bloom_filter, shift, expires)

    def find(self, id_hi: Array, bits: Array) -> tuple[Ints, Array] | None:
        """Returns the records whose hashes match in the top 40 bits, each with the index of its hash in `id_hi`."""
        maybe, start, end = self.locate(id_hi, bits)
        if not (end > start).any():
            return None
        which, at = expand(start, end)
        return maybe[which], self.records.take((self.hashes[at] & _POSITION_MASK).view(np.int64))

    def locate(self, id_hi: Array, bits: Array) -> tuple[Ints, Ints, Ints]:
        """Returns the indexes in `id_hi` that pass the filter, and where each one's entries start and end."""
        maybe = np.flatnonzero(self.bloom_filter.take((id_hi >> self.filter_shift).view(np.int64)) & bits == bits)
        if not len(maybe):
            return maybe, maybe, maybe
        highest, start = id_hi[maybe] | _POSITION_MASK, self.hashes.searchsorted(id_hi[maybe] & ~_POSITION_MASK)
        # Nearly every id has one record or none, which the next two hashes show without a second search.
        end = np.minimum(start + (self.hashes.take(start, mode="clip") <= highest), len(self.hashes))
        has_more = self.hashes.take(end, mode="clip") <= highest
        end[has_more] = self.hashes.searchsorted(highest[has_more], side="right")
        return maybe, start, end


def _filter_bits(id_hi: Array) -> Array:
    """Returns each hash's three bits in its word of a blocked Bloom filter (Putze, Sanders and Singler, 2007)."""
    # These three 6-bit slices lie above the low 24 bits, which a run overwrites.
    first, second, third = (np.uint64(1) << (id_hi >> np.uint64(shift) & np.uint64(63)) for shift in (24, 30, 36))
    bits: Array = first | second | third
    return bits
