"""Records of one kind: the journal, and the index over it."""

import numpy as np

from monitor.arrays import Array
from monitor.join.index import Index
from monitor.store.database import Database
from monitor.store.journal import Journal


class Memory:
    def __init__(self, database: Database, owner: str, kind: str, dtype: np.dtype) -> None:
        self.journal = Journal(database, owner, kind, dtype)
        self.index = Index(dtype, database.folder)

    def add(self, records: Array, clock: int) -> None:
        if len(records):
            self.journal.append(records)
            self.index.add(records, clock)
