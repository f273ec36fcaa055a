"""Being in a consumer group, for the partitions that it gives out. Another connection reads them.

kafka-python drops a group join that ends between two polls, so this consumer does nothing but poll.
"""

import threading
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from kafka import ConsumerRebalanceListener, KafkaConsumer, TopicPartition

from monitor.cluster.terms import Terms

POLL_MS = 200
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
        self._consumer.subscribe(list(topics), listener=self)
        self._thread = threading.Thread(target=self._run, name=f"group {group}", daemon=True)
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
        return self._seat

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._seat = Seat(frozenset(assigned), self._consumer.group_metadata())

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._seat = None

    def on_partitions_lost(self, lost: Collection[TopicPartition]) -> None:
        self._seat = None

    def _run(self) -> None:
        try:
            with closing(self._consumer):
                while not self._leaving.is_set():
                    self._consumer.poll(POLL_MS)
        except Exception as error:
            self._error = error
