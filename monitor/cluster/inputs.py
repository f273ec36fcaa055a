"""A worker's share of the input partitions, read from where their last owner's transactions left off."""

from collections.abc import Callable
from dataclasses import replace

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition

from monitor.cluster.membership import Seat
from monitor.cluster.messages import Mark, Remarks
from monitor.cluster.terms import Terms
from monitor.daemon.topics import Topics
from monitor.events.batch import Records
from monitor.events.routes import keyed_topics
from monitor.sources.kafka import TIMEOUT_MS, Bookmark
from monitor.sources.reader import Reader
from monitor.store.database import Database
from monitor.store.documents import Documents
from monitor.store.logs import read_offsets
from monitor.times import DAWN


class Inputs:
    """For one seat. If what it gave is not committed, drop it."""

    def __init__(self, terms: Terms, cluster: str, seat: Seat, database: Database, wake: Callable[[], None]) -> None:
        self.seat = seat
        self._cluster = cluster
        self._bookmark = self._resume(terms, database)
        keyed = keyed_topics(terms.settings)
        self.reader = Reader(terms.kafka, terms.settings.topics, self._bookmark, wake, seat.partitions, DAWN, keyed)

    @property
    def offsets(self) -> dict[TopicPartition, OffsetAndMetadata]:
        """Each says which cluster counted it, and in which topic of that name."""
        ids, positions = self._bookmark.topic_ids, self._bookmark.offsets
        mine = [key for key in self.seat.partitions if key in positions]
        return {key: OffsetAndMetadata(positions[key], f"{self._cluster} {ids[key.topic]}", -1) for key in mine}

    def take(self) -> tuple[list[Records], Remarks, Mark | None]:
        polls, before = self.reader.take(), self._bookmark
        if not polls:
            return [], Remarks(), None
        self._bookmark = after = polls[-1].bookmark
        mine = [key for key in polls[-1].partitions if key in self.seat.partitions]
        moved = [(key, after.offsets[key]) for key in mine if after.offsets[key] != before.offsets.get(key)]
        # Only the ids that it is sure of, since it may not have noticed yet that another topic was made anew.
        read = {topic for (topic, _), _ in moved}
        ids = {
            name: each for name, each in after.topic_ids.items() if name in read or each != before.topic_ids.get(name)
        }
        remarks = Remarks(offsets=moved, topic_ids=ids, lost_records=after.lost - before.lost)
        mark = Mark(mine, polls[-1].partitions, polls[-1].until)
        return [records for polled in polls for records in polled.records], remarks, mark

    def _resume(self, terms: Terms, database: Database) -> Bookmark:
        """The evaluator's copy serves where the group has no offset of this cluster's, or has let it expire."""
        stored = Bookmark(read_offsets(database), Documents(database).read("topics", Topics()).ids)
        database.rollback()
        # A consumer of committed records waits here for a transaction that is still open.
        own = {"group_id": terms.kafka.group, "isolation_level": "read_committed"}
        with KafkaConsumer(**terms.options(KafkaConsumer) | own) as consumer:
            found = {key: consumer.committed(key, True, terms.timeout_ms + TIMEOUT_MS) for key in self.seat.partitions}
        ours = {key: each for key, each in found.items() if each and each.metadata.startswith(self._cluster)}
        ids = stored.topic_ids | {key.topic: each.metadata.partition(" ")[2] for key, each in ours.items()}
        offsets = {key: at for key, at in stored.offsets.items() if stored.topic_ids.get(key[0]) == ids.get(key[0])}
        return replace(stored, offsets=offsets | {key: each.offset for key, each in ours.items()}, topic_ids=ids)
