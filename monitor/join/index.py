"""Finds the join's records by id or by unit, a whole batch at a time.

The index is a small log-structured merge tree. Records are added as immutable *runs*, which pass through three tiers:

1. *Fresh* runs are on the heap. Runs of similar size are merged.
2. Once the fresh runs have 8 MB, the next commit *spills* them to one file.
3. Spilled runs are merged into one *sealed* run once they have 64 MB. A run is dropped once its records have expired.

The journal has the same records. A start opens the files, and reads only the journal's blocks that are in none.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from monitor.core.arrays import Array, Bools, Ints, run_starts, stack
from monitor.join.run_files import NO_SUMMARY, RunFiles, Summariser
from monitor.join.runs import FileRun, HeapRun, Probe
from monitor.store.checked_file import DamagedFile
from monitor.store.database import Database
from monitor.store.journal import Blocks, Journal

T = TypeVar("T")
SPILL_BYTES = 8 << 20
SEAL_BYTES = 64 << 20
"""A sealed run is merged no further, so that it spans little time and expires soon after its records do."""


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


class Index:
    """Records with the fields of `key` and with `expires`, in a journal and in runs. Creating an index loads it.

    A record has expired once the clock reaches `expires`. A file that proves damaged is rebuilt from the journal,
    before any lookup is answered from it.
    """

    def __init__(
        self,
        database: Database,
        owner: str,
        kind: str,
        dtype: np.dtype,
        clock: int,
        key: KeyFields = BY_ID,
        summariser: Summariser = NO_SUMMARY,
    ) -> None:
        self.journal = Journal(database, owner, kind, dtype)
        """For reading. Saved records may be changed only after `abandon`."""
        self._dtype, self._key, self._is_durable = dtype, key, database.durable
        self._summarise = summariser.summarise
        self._files = RunFiles(database, self.journal, key.high, summariser)
        self._fresh: list[HeapRun] = []
        self._fresh_blocks: Blocks = {}  # the journal's blocks that are in no file
        self._expired: list[FileRun] = []  # those that are still listed
        self._is_abandoned = False
        self._stored, unlisted, dropped = self._files.open(self.journal.blocks(), clock)
        opened = len(self._stored)
        self._load(unlisted, clock)
        if len(self._stored) > opened and not dropped:
            self._files.report_unlisted(len(self._stored) - opened)

    def summaries(self) -> Iterator[Array]:
        """Yields the summaries of all the runs. Right after loading, those cover every record of the journal."""
        yield from (run.summary for run in self._stored)
        yield from (self._summarise(run.records) for run in self._fresh)

    def find(self, keys: Keys, clock: int) -> tuple[Ints, Array]:
        """Returns every unexpired record of these keys, as the key indexes and the records."""
        hits = self._repairing(lambda: self._read(Probe(keys.id_hi))) if self._stored or self._fresh else []
        if not hits:
            return np.empty(0, np.int64), np.empty(0, self._dtype)
        key_indexes, candidates = zip(*hits, strict=True)
        key_index, records = hits[0] if len(hits) == 1 else (np.concatenate(key_indexes), stack(candidates))
        high, low = self._key
        same_key = (records[high] == keys.id_hi[key_index]) & (records[low] == keys.id_lo[key_index])
        wanted = same_key & (records["expires"] > clock)
        return (key_index, records) if wanted.all() else (key_index[wanted], records.compress(wanted))

    def count(self, keys: Keys) -> Ints:
        """Returns how many records `find` would read for each key. Some of those may have expired."""
        probe = Probe(keys.id_hi)
        return self._repairing(lambda: sum((run.count(probe) for run in self._runs), np.zeros(len(keys.id_hi), int)))

    def add(self, records: Array, clock: int) -> None:
        """Adds the records as a new run, merged with the latest fresh runs that are at most twice as large."""
        if not len(records):
            return
        self.journal.append(records)
        parts, size = [records], len(records)
        while self._fresh and self._fresh[-1].size <= 2 * size:
            parts.insert(0, self._fresh.pop().records)
            size += len(parts[0])
        records = stack(parts)
        if (is_expired := records["expires"] <= clock).any():
            records = records.compress(~is_expired)
        if len(records):
            self._fresh.append(HeapRun(records, self._key.high))
        # A file holds whole blocks of the journal, so a durable index spills only in `save`.
        if not self._is_durable and self._must_spill:
            self._spill(clock)

    def expire(self, clock: int) -> None:
        """Drops the runs in which every record has expired."""
        self._fresh = [run for run in self._fresh if run.expires > clock]
        self._expired += [run for run in self._stored if run.expires <= clock]
        self._stored = [run for run in self._stored if run.expires > clock]
        if not self._is_durable:
            self._drop_expired()

    def save(self, clock: int) -> None:
        """Writes the added records to the journal, deletes the blocks that have expired by `clock`, and spills."""
        must_spill = self._must_spill and not self._is_abandoned
        deleted, written = self.journal.save(clock, merge=must_spill)
        if self._is_abandoned:
            return
        self._drop_expired()
        if deleted:
            self._files.on_deleted(deleted, clock)
            self._fresh_blocks = {block: at for block, at in self._fresh_blocks.items() if block not in deleted}
        self._fresh_blocks |= written
        self._repair()
        if must_spill:
            self._spill(clock)

    def abandon(self) -> Journal:
        """Gives up every file, and returns the journal to be changed. The caller then saves, and loads a new index.

        Even a file whose blocks stay as they are must go, since it may still hold expired records.
        """
        self._files.drop_all()
        self._stored, self._fresh, self._is_abandoned = [], [], True
        return self.journal

    def remove(self, is_removed: Callable[[Array], Bools]) -> None:
        """Abandons the index, and removes the saved records that `is_removed` marks."""
        self.abandon().remove(is_removed)

    @property
    def _runs(self) -> Sequence[FileRun | HeapRun]:
        return (*self._stored, *self._fresh)

    @property
    def _must_spill(self) -> bool:
        return self._bytes(self._fresh) >= SPILL_BYTES

    def _bytes(self, runs: Sequence[FileRun | HeapRun]) -> int:
        return sum(run.size for run in runs) * self._dtype.itemsize

    def _load(self, blocks: Blocks, clock: int) -> None:
        """Reads the blocks that are in no file, and writes a file for each SEAL_BYTES of them."""
        parts, size = [], 0
        for block, records in self.journal.read_blocks(blocks):
            parts.append(records)
            self._fresh_blocks[block], size = blocks[block], size + records.nbytes
            if size >= SEAL_BYTES or (size >= SPILL_BYTES and block == next(reversed(blocks))):
                self._stored.append(self._files.write(parts, self._fresh_blocks, clock))
                parts, size, self._fresh_blocks = [], 0, {}
        if parts:
            self._fresh.append(HeapRun(stack(parts), self._key.high))

    def _read(self, probe: Probe) -> list[tuple[Ints, Array]]:
        """Returns the matching records of each run that has some, with their indexes in the probe."""
        located = ((run, *run.locate(probe)) for run in self._runs)
        return [(indexes, run.take(positions)) for run, indexes, positions in located if len(positions)]

    def _spill(self, clock: int) -> None:
        self._stored.append(self._files.write([run.records for run in self._fresh], self._fresh_blocks, clock))
        self._fresh, self._fresh_blocks = [], {}
        self._repairing(lambda: self._seal(clock))

    def _seal(self, clock: int) -> None:
        """Merges the spilled runs if they are large enough. A run from before a field was added stays as it is."""
        spilled = [run for run in self._stored if self._bytes([run]) < SEAL_BYTES and run.bounds.dtype == self._dtype]
        if self._bytes(spilled) >= SEAL_BYTES:
            sealed = self._files.merge(spilled, clock)
            self._stored = [*(run for run in self._stored if run not in spilled), sealed]

    def _drop_expired(self) -> None:
        self._files.drop(self._expired)
        self._expired = []

    def _repairing(self, action: Callable[[], T]) -> T:
        """Runs an action that reads the files, and runs it again after rebuilding any that it finds damaged.

        Gives up, as on any error of the disk, once there has been more damage than there are files.
        """
        for _ in range(len(self._stored)):
            try:
                return action()
            except DamagedFile:
                self._repair()
        return action()

    def _repair(self) -> None:
        """Rebuilds the runs in which a lookup or the background check has found damage."""
        for run in [run for run in self._stored if run.file.damage]:
            at = self._stored.index(run)
            self._stored[at : at + 1] = self._files.rebuild(run)
