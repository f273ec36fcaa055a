"""A worker's share of the input partitions, read from where their last owner's transactions left off.

Being in a consumer group, for the partitions that it gives out. Another connection reads them.

kafka-python drops a group join that ends between two polls, so this consumer does nothing but poll. It also never
finishes one that new partitions have prompted if a poll ends first. So it learns the partitions before it joins, and
gives up on a rebalance that outlasts any real one.
"""

import threading
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaTimeoutError

from monitor.core.times import MIN_TIME, now
from monitor.ingest.batch import Records
from monitor.ingest.decoder import keyed_topics
from monitor.ingest.kafka.connection import TIMEOUT_MS, SourceCheckpoint
from monitor.ingest.kafka.reader import Reader
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.messages import ControlData, WatermarkMessage
from monitor.runtime.daemon.topics import Topics
from monitor.store.database import Database
from monitor.store.logs import read_offsets
from monitor.store.state import StateStore

POLL_MS = 1000
LEAVE_SECONDS = 5
METADATA_AGE_MS = 5000
HEARTBEATS_IN_A_SESSION = 10
"""A member hears of a rebalance only by its heartbeat."""


@dataclass(frozen=True)
class Assignment:
    partitions: frozenset[TopicPartition]
    generation: Any  # by which the broker refuses the offsets of a member that has since lost its seat


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, terms: ClusterConfig, group: str, topics: Collection[str], assignor: type) -> None:
        own = {
            "group_id": group,
            "auto_offset_reset": "latest",
            "partition_assignment_strategy": [assignor],
            "session_timeout_ms": terms.timeout_ms,
            "max_poll_interval_ms": terms.timeout_ms,
            "heartbeat_interval_ms": terms.timeout_ms // HEARTBEATS_IN_A_SESSION,
            "metadata_max_age_ms": METADATA_AGE_MS,
        }
        self._seat: Assignment | None = None
        self._error: Exception | None = None
        self._leaving = threading.Event()
        self._consumer = KafkaConsumer(**terms.options(KafkaConsumer) | own)
        self._longest_rebalance = 2 * terms.cluster.session_timeout
        self._seated = now()
        self._thread = threading.Thread(target=self._run, args=(list(topics),), name=f"group {group}", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join(LEAVE_SECONDS)

    @property
    def seat(self) -> Assignment | None:
        """None during a rebalance. Raises what has ended the membership."""
        if self._error:
            raise self._error
        if self._seat is None and now() > self._seated + self._longest_rebalance:
            raise KafkaTimeoutError("the consumer group has not given out its partitions")
        return self._seat

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._seat = Assignment(frozenset(assigned), self._consumer.group_metadata())

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._seated, self._seat = now(), None

    def on_partitions_lost(self, lost: Collection[TopicPartition]) -> None:
        self.on_partitions_revoked(lost)

    def _run(self, topics: list[str]) -> None:
        try:
            with closing(self._consumer):
                self._consumer.subscribe(topics, listener=self)
                for topic in topics:
                    self._consumer.partitions_for_topic(topic)
                while not self._leaving.is_set():
                    self._consumer.poll(POLL_MS)
        except Exception as error:
            self._error = error


class Inputs:
    """For one seat. If what it gave is not committed, drop it."""

    def __init__(
        self, terms: ClusterConfig, cluster: str, seat: Assignment, database: Database, wake: Callable[[], None]
    ) -> None:
        self.seat = seat
        self._cluster = cluster
        self._bookmark = self._resume(terms, database)
        keyed = keyed_topics(terms.settings)
        self.reader = Reader(terms.kafka, terms.settings.topics, self._bookmark, wake, seat.partitions, MIN_TIME, keyed)

    @property
    def offsets(self) -> dict[TopicPartition, OffsetAndMetadata]:
        """Each says which cluster counted it, and in which topic of that name."""
        ids, positions = self._bookmark.topic_ids, self._bookmark.offsets
        mine = [key for key in self.seat.partitions if key in positions]
        return {key: OffsetAndMetadata(positions[key], f"{self._cluster} {ids[key.topic]}", -1) for key in mine}

    def take(self) -> tuple[list[Records], ControlData, WatermarkMessage | None]:
        polls, before = self.reader.take(), self._bookmark
        if not polls:
            return [], ControlData(), None
        self._bookmark = after = polls[-1].bookmark
        mine = [key for key in polls[-1].partitions if key in self.seat.partitions]
        moved = [(key, after.offsets[key]) for key in mine if after.offsets[key] != before.offsets.get(key)]
        # Only the ids that it is sure of, since it may not have noticed yet that another topic was made anew.
        read = {topic for (topic, _), _ in moved}
        ids = {
            name: each for name, each in after.topic_ids.items() if name in read or each != before.topic_ids.get(name)
        }
        remarks = ControlData(offsets=moved, topic_ids=ids, lost_records=after.lost - before.lost)
        mark = WatermarkMessage(mine, polls[-1].partitions, polls[-1].until)
        return [records for polled in polls for records in polled.records], remarks, mark

    def _resume(self, terms: ClusterConfig, database: Database) -> SourceCheckpoint:
        """The evaluator's copy serves where the group has no offset of this cluster's, or has let it expire."""
        stored = SourceCheckpoint(read_offsets(database), StateStore(database).read("topics", Topics()).ids)
        database.rollback()
        # A consumer of committed records waits here for a transaction that is still open.
        own = {"group_id": terms.kafka.group, "isolation_level": "read_committed"}
        with KafkaConsumer(**terms.options(KafkaConsumer) | own) as consumer:
            found = {key: consumer.committed(key, True, terms.timeout_ms + TIMEOUT_MS) for key in self.seat.partitions}
        ours = {key: each for key, each in found.items() if each and each.metadata.startswith(self._cluster)}
        ids = stored.topic_ids | {key.topic: each.metadata.partition(" ")[2] for key, each in ours.items()}
        offsets = {key: at for key, at in stored.offsets.items() if stored.topic_ids.get(key[0]) == ids.get(key[0])}
        return replace(stored, offsets=offsets | {key: each.offset for key, each in ours.items()}, topic_ids=ids)
