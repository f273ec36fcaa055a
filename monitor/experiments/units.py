"""The arms in which each unit has been seen."""

import numpy as np

from monitor.arrays import Array, Bools, Ints
from monitor.join.index import Keys
from monitor.join.memory import Memory
from monitor.store.database import Database
from monitor.times import DAWN, FOREVER

_SEEN = np.dtype([("hi", "<u8"), ("lo", "u1"), ("expires", "<i8"), ("arm", "u1")])
_ARM_BITS = 8


class Units:
    def __init__(self, database: Database, owner: str) -> None:
        self._memory = Memory(database, owner, "units", _SEEN)
        for records in self._memory.journal.read():
            self._memory.index.add(records, DAWN)

    def note(self, hashes: Array, arm: Ints) -> tuple[Bools, int]:
        """Marks the first prediction of each new unit, and counts the units that now have a second arm."""
        records = np.zeros(len(hashes), _SEEN)
        records["hi"], records["arm"], records["expires"] = hashes, arm, FOREVER
        keys, entry = Keys.of(records)
        known_entry, known = self._memory.index.find(keys, DAWN)
        pairs, at = np.unique(entry << _ARM_BITS | arm, return_index=True)
        at = np.sort(at[~np.isin(pairs, known_entry << _ARM_BITS | known["arm"])])
        self._memory.add(records[at], DAWN)

        before = np.bincount(known_entry, minlength=len(keys.hi))
        after = before + np.bincount(entry[at], minlength=len(before))
        first = np.zeros(len(hashes), bool)
        first[np.unique(entry, return_index=True)[1][before == 0]] = True
        return first, int(np.count_nonzero((before < 2) & (after >= 2)))

    def save(self) -> None:
        self._memory.journal.save(DAWN)
