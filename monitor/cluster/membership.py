"""Being in a consumer group, for the partitions that it gives out. Another connection reads them.

kafka-python drops a group join that ends between two polls, so this consumer does nothing but poll. It also never
finishes one that new partitions have prompted if a poll ends first. So it learns the partitions before it joins, and
gives up on a rebalance that outlasts any real one.
"""

import threading
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from kafka import ConsumerRebalanceListener, KafkaConsumer, TopicPartition
from kafka.errors import KafkaTimeoutError

from monitor.cluster.terms import Terms
from monitor.times import now

POLL_MS = 1000
LEAVE_SECONDS = 5
METADATA_AGE_MS = 5000
HEARTBEATS_IN_A_SESSION = 10
"""A member hears of a rebalance only by its heartbeat."""


@dataclass(frozen=True)
class Seat:
    partitions: frozenset[TopicPartition]
    generation: Any  # by which the broker refuses the offsets of a member that has since lost its seat


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, terms: Terms, group: str, topics: Collection[str], assignor: type) -> None:
        own = {
            "group_id": group,
            "auto_offset_reset": "latest",
            "partition_assignment_strategy": [assignor],
            "session_timeout_ms": terms.timeout_ms,
            "max_poll_interval_ms": terms.timeout_ms,
            "heartbeat_interval_ms": terms.timeout_ms // HEARTBEATS_IN_A_SESSION,
            "metadata_max_age_ms": METADATA_AGE_MS,
        }
        self._seat: Seat | None = None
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
    def seat(self) -> Seat | None:
        """None during a rebalance. Raises what has ended the membership."""
        if self._error:
            raise self._error
        if self._seat is None and now() > self._seated + self._longest_rebalance:
            raise KafkaTimeoutError("the consumer group has not given out its partitions")
        return self._seat

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._seat = Seat(frozenset(assigned), self._consumer.group_metadata())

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
