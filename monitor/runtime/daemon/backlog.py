"""Decides how much of a Kafka backlog goes into one commit.

A commit has a fixed cost, and a large one writes the stored rows in their final form. So on a backlog, the writer goes
on reading before it commits. It reads in small pieces, and commits as soon as anybody waits for an answer.
"""

from dataclasses import dataclass, field
from time import monotonic

from monitor.ingest.batch import Batch
from monitor.ingest.kafka.reader import Reader

MAX_EVENTS = 100_000
MAX_BYTES = 64 << 20
MAX_SECONDS = 2
"""A commit is due at MAX_EVENTS events, at MAX_BYTES of decoded events, or this long after its first event."""
MIN_LAG = 10_000
"""Fewer unread records than this are no backlog."""


@dataclass
class Uncommitted:
    """Measures the events that have been taken since the last commit."""

    events: int = 0
    size: int = 0  # in bytes, as decoded
    since: float = field(default_factory=monotonic)

    def add(self, batch: Batch) -> None:
        if not self.events:
            self.since = monotonic()
        self.events += batch.count
        tables = (table for _, events in batch.events for table in (events.predictions, events.outcome_fields))
        self.size += sum(table.get_total_buffer_size() for table in tables if table is not None)

    def may_grow(self, reader: Reader | None) -> bool:
        """Says whether to take more of the reader's records before the commit."""
        if not reader or reader.problem or sum(reader.lag.values()) < MIN_LAG:
            return False
        return 0 < self.events < MAX_EVENTS and self.size < MAX_BYTES and monotonic() < self.since + MAX_SECONDS
