"""Defines the index's *runs*: records that never change, with their keys' hashes in sorted order and a Bloom filter.

A `HeapRun` is in memory. A `FileRun` maps a file, and verifies each part of it before a lookup first depends on it.
"""

from collections.abc import Iterable
from functools import cached_property

import msgspec
import numpy as np

from monitor.core.arrays import Array, Ints, conform, expand, run_starts
from monitor.join.records import mix
from monitor.store.blocks import pack_records, unpack_records
from monitor.store.checked_file import CheckedFile, FileWriter

_POSITION_MASK = np.uint64((1 << 24) - 1)
"""Selects the low 24 bits of an entry in a run's hashes. They are overwritten with the record's index in its run."""
_RECORDS_PER_FILTER_WORD = 6
_WORD = np.dtype("<u8")
_ROWS_PER_REDUCTION = 64
_PATTERNS = np.bitwise_or.reduce(
    [np.uint64(1) << (mix(np.arange(4096, dtype=np.uint64)) >> np.uint64(at) & np.uint64(63)) for at in (0, 6, 12, 18)]
)
"""Words with up to four scattered bits. Looking one up is several times quicker than setting the bits of each hash."""
_INTERPOLATE_FROM = 256, 100_000
"""The numbers of searches and of entries from which interpolation is quicker than a binary search."""
_INTERPOLATION_STEPS, _WINDOW = 3, 16


class Probe:
    """The high halves of the hashes that one lookup asks for, with what the runs' filters need of them."""

    def __init__(self, id_hi: Array) -> None:
        self.id_hi = id_hi
        self._bits = _filter_bits(id_hi)
        self._words: dict[int, Ints] = {}  # by the length of the filter

    def passing(self, bloom_filter: Array) -> Ints:
        """Returns the indexes of the hashes that a filter lets through."""
        if (words := self._words.get(len(bloom_filter))) is None:
            words = self._words[len(bloom_filter)] = _filter_words(self.id_hi, len(bloom_filter))
        found = bloom_filter.take(words, mode="wrap")  # No word is out of range, and this mode is the quickest.
        found &= self._bits
        passing: Ints = (found == self._bits).nonzero()[0]
        return passing


class HeapRun:
    """A run in memory. `high` names the field that is searched."""

    def __init__(self, records: Array, high: str) -> None:
        self.records, self.size, self.expires = records, len(records), int(records["expires"].max())
        self._hashes = _sorted_hashes(records[high])
        self._bloom_filter = _bloom_filter(self._hashes)

    def locate(self, probe: Probe) -> tuple[Ints, Ints]:
        """Finds the records whose hashes match in the top 40 bits. Returns their indexes in the probe and the run."""
        maybe = probe.passing(self._bloom_filter)
        return _search(self._hashes, probe, maybe) if len(maybe) else (maybe, maybe)

    def count(self, probe: Probe) -> Ints:
        """Returns how many records `locate` would find for each of the probe's hashes."""
        return _count(self._hashes, probe, probe.passing(self._bloom_filter))

    def take(self, positions: Ints) -> Array:
        return self.records.take(positions)


class _Description(msgspec.Struct, array_like=True):
    """What a run's file holds. The body has the records, the hashes and the filter, in that order."""

    size: int
    expires: int
    hashes_at: int
    filter_words: int
    bounds: bytes  # see `byte_bounds`
    summary: bytes


class FileRun:
    """A run in a file, which gives its records as `dtype`. Its methods raise DamagedFile rather than a wrong answer.

    The file leaves out the bytes that all the records share, such as their version and the high end of their times.
    """

    def __init__(self, file: CheckedFile, dtype: np.dtype) -> None:
        self.file, self._dtype = file, dtype
        self._about = about = msgspec.msgpack.decode(file.description, type=_Description)
        self.size, self.expires = about.size, about.expires
        self.bounds = unpack_records(about.bounds)
        packed, self._spread = _layouts(self.bounds)
        self._stored = file.view(0, packed, self.size)

    @classmethod
    def write(cls, writer: FileWriter, parts: Iterable[Array], high: str, bounds: Array, summary: Array) -> "FileRun":
        """Writes the parts as one run, and reads them only once. `bounds` are the `byte_bounds` of all of them."""
        (packed, spread), id_hi, expiries = _layouts(bounds), [], []
        for part in parts:
            id_hi.append(part[high].copy())
            expiries.append(int(part["expires"].max()))
            writer.append(part.view(spread).astype(packed))
        hashes = _sorted_hashes(np.concatenate(id_hi))
        bloom_filter, hashes_at = _bloom_filter(hashes), writer.align()
        writer.append(hashes)
        writer.append(bloom_filter)
        about = _Description(
            len(hashes), max(expiries), hashes_at, len(bloom_filter), pack_records(bounds), pack_records(summary)
        )
        return cls(writer.finish(msgspec.msgpack.encode(about)), bounds.dtype)

    @property
    def summary(self) -> Array:
        """The summary of the records that was given to `write`."""
        return unpack_records(self._about.summary)

    def locate(self, probe: Probe) -> tuple[Ints, Ints]:
        """Finds the records whose hashes match in the top 40 bits. Returns their indexes in the probe and the run."""
        maybe = probe.passing(self._bloom_filter)
        if not len(maybe):
            return maybe, maybe
        with self.file.reading():
            return _search(self._hashes, probe, maybe)

    def count(self, probe: Probe) -> Ints:
        """Returns how many records `locate` would find for each of the probe's hashes."""
        with self.file.reading():
            return _count(self._hashes, probe, probe.passing(self._bloom_filter))

    def take(self, positions: Ints) -> Array:
        records = self.bounds[:1].repeat(len(positions))
        with self.file.reading():
            if not self.file.is_verified:
                self.file.verify(positions * self._stored.itemsize, self._stored.itemsize)
            records.view(self._spread)[:] = self._stored.take(positions)
        return conform(records, self._dtype)

    @cached_property
    def _bloom_filter(self) -> Array:
        """A copy on the heap, so that most misses never touch the file."""
        with self.file.reading():
            return self._words(self._about.hashes_at + self.size * _WORD.itemsize, self._about.filter_words).copy()

    @cached_property
    def _hashes(self) -> Array:
        """All of them are verified for the first search, since a binary search may read any of them."""
        return self._words(self._about.hashes_at, self.size)

    def _words(self, offset: int, count: int) -> Array:
        self.file.verify(np.array([offset]), count * _WORD.itemsize)
        return self.file.view(offset, _WORD, count)


def byte_bounds(records: Array) -> Array:
    """Returns two records, with the minimum and the maximum of each byte."""
    size, octets = records.itemsize, records.view(np.uint8)
    # numpy reduces long rows many times faster than short ones, so many records are first taken as one row.
    whole = len(octets) - len(octets) % (_ROWS_PER_REDUCTION * size)
    if whole:
        rows = octets[:whole].reshape(-1, _ROWS_PER_REDUCTION * size)
        octets = np.concatenate([rows.min(axis=0), rows.max(axis=0), octets[whole:]])
    octets = octets.reshape(-1, size)
    return np.concatenate([octets.min(axis=0), octets.max(axis=0)]).view(records.dtype)


def _layouts(bounds: Array) -> tuple[np.dtype, np.dtype]:
    """Returns two layouts of the bytes that differ between records: packed, and at their offsets in a whole record."""
    least, most = bounds.view(np.uint8).reshape(2, -1)
    is_kept = least != most
    is_kept[0] = True  # Keep at least one byte, since a stored record cannot be empty.
    spans = np.flatnonzero(np.diff(is_kept, prepend=0, append=0)).reshape(-1, 2).tolist()
    names, formats = [f"at{start}" for start, _ in spans], [f"V{end - start}" for start, end in spans]
    offsets = [start for start, _ in spans]
    packed = np.dtype({"names": names, "formats": formats})
    return packed, np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": bounds.itemsize})


def _sorted_hashes(id_hi: Array) -> Array:
    """Returns each hash with its index in place of its low bits, sorted."""
    hashes: Array = id_hi & ~_POSITION_MASK
    hashes |= np.arange(len(id_hi), dtype=np.uint64)
    hashes.sort()
    return hashes


def _search(hashes: Array, probe: Probe, maybe: Ints) -> tuple[Ints, Ints]:
    """Searches a run for some of a probe's hashes. Returns each match's index in the probe, and its position."""
    highest = probe.id_hi[maybe] | _POSITION_MASK
    start = _lower_bounds(hashes, highest ^ _POSITION_MASK)
    # Nearly every id has one record or none, which the next two hashes show without a second search.
    entries = hashes.take(start, mode="clip")
    found = ((entries | _POSITION_MASK) == highest).nonzero()[0]
    maybe, start, highest, entries = maybe[found], start[found], highest[found], entries[found]
    has_more = hashes.take(start + 1, mode="clip") <= highest
    if has_more.any():
        end = start + 1
        end[has_more] = hashes.searchsorted(highest[has_more], side="right")
        which, at = expand(start, end)
        maybe, entries = maybe[which], hashes[at]
    return maybe, (entries & _POSITION_MASK).view(np.int64)


def _lower_bounds(hashes: Array, wanted: Array) -> Ints:
    """Returns `hashes.searchsorted(wanted)`, with fewer reads from memory if there are many of both.

    Hashes are spread evenly, so interpolating a few times comes within a few entries of the place. A binary search
    finds the places that this misses.
    """
    if len(wanted) < _INTERPOLATE_FROM[0] or len(hashes) < _INTERPOLATE_FROM[1]:
        return hashes.searchsorted(wanted)
    entries_per_value = len(hashes) / 2**64
    guess = (wanted * entries_per_value).astype(np.int64)
    for _ in range(_INTERPOLATION_STEPS):
        guess += ((wanted - hashes.take(guess, mode="clip")).view(np.int64) * entries_per_value).astype(np.int64)
    first = np.clip(guess - _WINDOW // 2, 0, len(hashes) - _WINDOW)
    below = (hashes.take(np.arange(_WINDOW)[:, None] + first) < wanted).sum(axis=0, dtype=np.uint8)
    places: Ints = first + below
    missed = ((below == 0) | (below == _WINDOW)).nonzero()[0]
    places[missed] = hashes.searchsorted(wanted[missed])
    return places


def _count(hashes: Array, probe: Probe, maybe: Ints) -> Ints:
    counts, highest = np.zeros(len(probe.id_hi), np.int64), probe.id_hi[maybe] | _POSITION_MASK
    counts[maybe] = hashes.searchsorted(highest, side="right") - hashes.searchsorted(highest ^ _POSITION_MASK)
    return counts


def _bloom_filter(hashes: Array) -> Array:
    """Returns a blocked Bloom filter of sorted hashes (Putze, Sanders and Singler, 2007)."""
    bloom_filter = np.zeros(1 << max((len(hashes) // _RECORDS_PER_FILTER_WORD).bit_length(), 1), np.uint64)
    words = _filter_words(hashes, len(bloom_filter))
    starts = run_starts(words).nonzero()[0]
    bloom_filter[words[starts]] = np.bitwise_or.reduceat(_filter_bits(hashes), starts)
    return bloom_filter


def _filter_words(id_hi: Array, length: int) -> Ints:
    """Returns the index of each hash's word in a filter, whose length is a power of two."""
    return (id_hi >> np.uint64(65 - length.bit_length())).view(np.int64)


def _filter_bits(id_hi: Array) -> Array:
    """Returns each hash's bits in its word of a filter: the pattern that the 12 bits above its low 24 select."""
    bits: Array = _PATTERNS.take((id_hi >> np.uint64(24)).view(np.int64) & len(_PATTERNS) - 1)
    return bits
