"""Keeps the checkpoint of the input topics in the database, with a record of what those topics have lost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from monitor.core.times import MIN_TIME, iso
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.store.database import Database
from monitor.store.logs import read_offsets, remove_offsets, write_offsets
from monitor.store.state import Documents, StateStore


class Losses(NamedTuple):
    """Input that is gone for good."""

    records: int  # how many records Kafka deleted before they were read
    remade_topics: int  # how often a topic was found deleted and created again


@dataclass
class TopicHistory:
    """What is stored about the input topics besides their offsets: their ids, and what they have lost."""

    ids: dict[str, str] = field(default_factory=dict)
    lost: int = 0
    lost_at: int = MIN_TIME  # when the latest loss was noticed
    remade: dict[str, list[int]] = field(default_factory=dict)  # when each topic was found to have a new id


class CheckpointStore:
    """Keeps the checkpoint of the input topics in the database. `latest` is the one that the next commit stores."""

    def __init__(self, database: Database, store: StateStore) -> None:
        self._database = database
        self._topics = store.load("topics", TopicHistory())
        self.latest = SourceCheckpoint(read_offsets(database), self._topics.ids, self._topics.lost)

    @property
    def documents(self) -> Documents:
        return {"topics": self._topics}

    @property
    def losses(self) -> Losses:
        return Losses(self._topics.lost, sum(map(len, self._topics.remade.values())))

    def update(self, checkpoint: SourceCheckpoint, wall: int) -> bool:
        """Writes the offsets that have moved, and records new losses. Returns whether anything changed."""
        if checkpoint == self.latest:
            return False
        remove_offsets(self._database, self.latest.offsets.keys() - checkpoint.offsets.keys())
        write_offsets(self._database, dict(checkpoint.offsets.items() - self.latest.offsets.items()))
        topics = self._topics
        for name, topic_id in checkpoint.topic_ids.items():
            if topics.ids.get(name) not in (None, "", topic_id):
                topics.remade.setdefault(name, []).append(wall)
        if checkpoint.lost > topics.lost:
            topics.lost_at = wall
        topics.ids, topics.lost = checkpoint.topic_ids, checkpoint.lost
        self.latest = checkpoint
        return True

    def notes(self) -> Iterator[str]:
        """Yields a note for each loss. These notes never go away, since the totals lack those events for good."""
        if self._topics.lost:
            yield (
                f"Kafka deleted {self._topics.lost:,} records before they were read, so they are missing from "
                f"every metric. The latest loss was noticed at {iso(self._topics.lost_at)}."
            )
        for name, times in self._topics.remade.items():
            yield (
                f"The topic {name} was deleted and created again (noticed at {iso(times[-1])}). Any unread records "
                "of the old topic are lost, and their number is unknown."
            )
