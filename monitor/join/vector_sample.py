"""Keeps the vectors that an embedding's directions will be fitted to. These are the only vectors that are stored.

The sample is the ids with the lowest hashes in each version, so it does not depend on the order of the batches. The
versions get equal parts of it, as far as they can fill them, so that a small canary has enough vectors too.

The journal's records have one size, and vectors do not. A vector is therefore stored as *pieces* in a row.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from monitor.core.arrays import Array, Bools, Floats, Ints, run_starts, stack
from monitor.core.times import MAX_TIME
from monitor.ingest.vectors import NUMBER, Vectors
from monitor.store.journal import Journal

MAX_VECTORS = 6_000
PIECE_LENGTH = 128
MAX_PIECES = (32 << 20) // (PIECE_LENGTH * NUMBER.itemsize)
"""The numbers take at most 32 MiB, which is 2,048 vectors of the greatest length."""

HEAD = np.dtype(
    [
        ("id_hi", "<u8"),  # the hash of the id alone, also in a join by unit
        ("version_hash", "<u4"),
        ("version", "<u2"),
        ("version_key", "<u4"),  # the version as a `Projection` names it
        ("ts", "<i8"),
        ("expires", "<i8"),
        ("began", "<i8"),  # the sampling period's start; in every row, since the earliest row may be evicted
        ("excess_weight", "<f8"),
        ("length", "<u2"),
    ]
)
"""What is kept of a prediction beside its vector."""
PIECE = np.dtype([*HEAD.descr, ("piece", "u1"), ("numbers", NUMBER, (PIECE_LENGTH,))])


class VectorSample:
    """One embedding's sample. It is read from the `journal` when it is first needed."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._evicted = 0  # how many of the journal's pieces have left the sample

    @cached_property
    def _pieces(self) -> Array:
        stored = stack([np.empty(0, PIECE), *self._journal.read()])
        kept = _lowest_hashes(stored)
        self._evicted = len(stored) - len(kept)
        return kept

    @cached_property
    def heads(self) -> Array:
        """A HEAD for each vector."""
        return _heads(self._pieces)

    @property
    def vectors(self) -> Vectors:
        starts = np.flatnonzero(self._pieces["piece"] == 0) * PIECE_LENGTH
        lengths = self.heads["length"].astype(np.int64)
        return Vectors(self._pieces["numbers"].ravel(), starts, lengths, np.zeros(len(starts), bool))

    def represents(self) -> Floats:
        """Returns how many of its version's predictions each vector stands for.

        If a version's hashes reach only a tenth of their range, that is ten. A version that fits whole gets 1.
        """
        heads, represents = self.heads, np.ones(len(self.heads))
        if len(heads) == MAX_VECTORS or len(self._pieces) + _piece_counts(heads).max() > MAX_PIECES:
            versions, counts = np.unique(heads["version"], return_counts=True)
            for version in versions[counts >= counts.max() - 1]:
                own = heads["version"] == version
                represents[own] = 2.0**64 / max(float(heads["id_hi"][own].max()), 1)
        return represents

    def offer(self, heads: Array, vectors: Vectors, rows: Ints) -> None:
        """Adds those of some `rows` of `vectors` that belong in the sample. `heads` has an entry for each of `rows`."""
        old, is_kept = self._pieces, _are_kept(stack([self.heads, heads]))
        stays, enters = is_kept[: len(self.heads)], is_kept[len(self.heads) :]
        if not enters.any():
            return
        added = []
        for length in np.unique(heads["length"][enters]):
            chosen = enters & (heads["length"] == length)
            added.append(_as_pieces(heads[chosen], vectors.matrix(rows[chosen])))
        self._journal.append(stack(added))
        staying = old if stays.all() else old.compress(stays.repeat(_piece_counts(self.heads)))
        self._evicted += len(old) - len(staying)
        self._pieces = stack([staying, *added])
        self.heads = _heads(self._pieces)

    def remove(self, is_removed: Callable[[Array], Bools]) -> None:
        """Removes saved vectors. If the earliest go, the sampling period begins with those that are left."""
        before = self.heads["ts"].min(initial=MAX_TIME)
        self._journal.remove(is_removed)
        self._unload()
        if before < (first := self.heads["ts"].min(initial=MAX_TIME)) < MAX_TIME:
            self._pieces["began"] = self.heads["began"] = first
            self._journal.clear()
            self._journal.append(self._pieces)
            self._journal.save(int(first))
        self._unload()

    def clear(self) -> None:
        self._journal.clear()
        self._pieces, self.heads, self._evicted = np.empty(0, PIECE), np.empty(0, HEAD), 0

    def save(self, clock: int) -> None:
        """Writes the new vectors, and deletes the evicted ones once they are half as many as the sample."""
        self._journal.save(clock)
        if self._evicted and 2 * self._evicted >= len(self._pieces):
            # In a cluster, the journal has the other workers' vectors too.
            self._journal.append(_lowest_hashes(stack([np.empty(0, PIECE), *self._journal.take()])))
            self._journal.save(clock)
            self._evicted = 0

    def _unload(self) -> None:
        vars(self).pop("_pieces", None)
        vars(self).pop("heads", None)


def _piece_counts(heads: Array) -> Ints:
    counts: Ints = -(-heads["length"].astype(np.int64) // PIECE_LENGTH)
    return counts


def _heads(pieces: Array) -> Array:
    return pieces[list(HEAD.names or ())].astype(HEAD).compress(pieces["piece"] == 0)


def _as_pieces(heads: Array, matrix: Array) -> Array:
    count = int(_piece_counts(heads)[0])
    pieces = np.zeros((len(heads), count), PIECE)
    for name in HEAD.names or ():
        pieces[name] = heads[name][:, None]
    pieces["piece"] = np.arange(count)
    padded = np.pad(matrix, ((0, 0), (0, count * PIECE_LENGTH - matrix.shape[1])))
    pieces["numbers"] = padded.reshape(len(heads), count, PIECE_LENGTH)
    return pieces.ravel()


def _lowest_hashes(pieces: Array) -> Array:
    heads = _heads(pieces)
    return pieces.compress(_are_kept(heads).repeat(_piece_counts(heads)))


def _are_kept(heads: Array) -> Bools:
    """Marks the vectors that fit, without duplicates. The versions take turns, each adding its lowest hash."""
    order = np.lexsort((heads["version_hash"], heads["id_hi"], heads["version"]))
    order = order[run_starts(*(heads[name][order] for name in ("version", "id_hi", "version_hash")))]
    versions = heads["version"][order]
    order = order[np.argsort(np.arange(len(order)) - versions.searchsorted(versions), kind="stable")][:MAX_VECTORS]
    is_kept = np.zeros(len(heads), bool)
    is_kept[order[_piece_counts(heads)[order].cumsum() <= MAX_PIECES]] = True
    return is_kept
