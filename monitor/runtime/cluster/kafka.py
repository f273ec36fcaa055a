"""Wraps the parts of Kafka that only a cluster needs: consumer groups, transactions and the cluster's own topic."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from kafka import ConsumerRebalanceListener, KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from monitor.core.errors import UserError
from monitor.core.times import monotonic_us
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.messages import MAX_MESSAGE_BYTES

TOPIC_CONFIGS = {"cleanup.policy": "delete", "max.message.bytes": str(MAX_MESSAGE_BYTES)}
"""Shuffle messages have no Kafka key, so a broker that compacts topics by default would refuse them."""

POLL_MS = 1000
LEAVE_SECONDS = 5
METADATA_AGE_MS = 5000
HEARTBEATS_PER_SESSION = 10
"""Heartbeats are frequent, because a member learns of a rebalance only from the reply to one."""

LINGER_MS = 5
CLOSE_SECONDS = 1
MESSAGE_EXPIRY_SECONDS = 150
"""After this long, a producer has given up on the messages that it could not send."""


def ensure_topic(config: ClusterConfig) -> str:
    """Creates the cluster's topic if it is missing, with a partition for each shard, and returns the topic's id.

    Raises UserError if the topic may not be created, or has too few partitions.
    """
    name, shards = config.topic, config.cluster.shards
    with KafkaAdminClient(**config.client_options(KafkaAdminClient)) as admin:
        [topic] = admin.describe_topics([name])
        try:
            if topic["error_code"] == UnknownTopicOrPartitionError.errno:
                with suppress(TopicAlreadyExistsError):
                    # A replication factor of -1 asks for the broker's default.
                    wanted = {"num_partitions": shards, "replication_factor": -1, "configs": TOPIC_CONFIGS}
                    admin.create_topics({name: wanted}, wait_for_metadata=True)
                [topic] = admin.describe_topics([name])
            if topic["error_code"]:
                raise for_code(topic["error_code"])()
        except KafkaError as error:
            if error.retriable:
                raise
            raise UserError(
                f"Kafka refuses to create or describe the topic {name} ({type(error).__name__}). Create it, and let "
                f"this client read and write it: kafka-topics.sh --bootstrap-server {config.kafka.servers[0]} "
                f"--create --topic {name} --partitions {shards}"
                + "".join(f" --config {key}={value}" for key, value in TOPIC_CONFIGS.items())
            ) from None
    if len(topic["partitions"]) < shards:
        raise UserError(
            f"the topic {name} has {len(topic['partitions'])} partitions, and needs one for each of the {shards} "
            "shards. Add partitions, or name another topic as `cluster.topic`"
        )
    return str(topic["topic_id"])


@dataclass(frozen=True)
class Assignment:
    """The partitions that a consumer group has given to this worker."""

    partitions: frozenset[TopicPartition]
    generation: Any  # lets the broker refuse the offsets of a member that has since lost these partitions


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Keeps a worker in a consumer group, only to be assigned partitions. Another connection reads them.

    This works around two faults of kafka-python:

    1. It drops a request to join the consumer group if the reply comes between two polls. So this consumer does nothing
       but poll.
    2. If new partitions trigger a rebalance and a poll ends first, it never finishes rejoining. So this consumer learns
       the partitions before it joins, and gives up on a rebalance after two session timeouts.
    """

    def __init__(self, config: ClusterConfig, group: str, topics: Collection[str], assignor: type) -> None:
        options = {
            "group_id": group,
            "auto_offset_reset": "latest",
            "partition_assignment_strategy": [assignor],
            "session_timeout_ms": config.timeout_ms,
            "max_poll_interval_ms": config.timeout_ms,
            "heartbeat_interval_ms": config.timeout_ms // HEARTBEATS_PER_SESSION,
            "metadata_max_age_ms": METADATA_AGE_MS,
        }
        self._assignment: Assignment | None = None
        self._error: Exception | None = None
        self._leaving = threading.Event()
        self._consumer = KafkaConsumer(**config.client_options(KafkaConsumer) | options)
        self._rebalance_timeout = 2 * config.cluster.session_timeout
        self._rebalance_began = monotonic_us()
        self._thread = threading.Thread(target=self._run, args=(list(topics),), name=f"group {group}", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join(LEAVE_SECONDS)

    @property
    def assignment(self) -> Assignment | None:
        """The current assignment, or None during a rebalance. Raises the error that ended the membership, if any."""
        if self._error:
            raise self._error
        if self._assignment is None and monotonic_us() > self._rebalance_began + self._rebalance_timeout:
            raise KafkaTimeoutError("the consumer group has not given out its partitions")
        return self._assignment

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._assignment = Assignment(frozenset(assigned), self._consumer.group_metadata())

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._rebalance_began, self._assignment = monotonic_us(), None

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


class TransactionalProducer:
    """Writes to the cluster's topic in transactions that time out.

    kafka-python's transactional calls have no timeout, and after an outage one may never return. After any error,
    create a new producer with the same `transactional_id`: that settles the transaction that this one left open.
    """

    def __init__(self, config: ClusterConfig, transactional_id: str) -> None:
        self._topic, self._timeout_seconds = config.topic, config.timeout_ms / 1000
        options = {
            "transactional_id": transactional_id,
            "transaction_timeout_ms": config.timeout_ms,
            "linger_ms": LINGER_MS,
            "max_block_ms": config.timeout_ms,
            "max_request_size": MAX_MESSAGE_BYTES,
        }
        self._producer = KafkaProducer(**config.client_options(KafkaProducer) | options)

    def __enter__(self) -> Self:
        try:
            _call_with_timeout(self._producer.init_transactions, self._timeout_seconds)
        except KafkaError:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # The shards can read nothing past an open transaction.
        with suppress(KafkaError):
            _call_with_timeout(self._producer.abort_transaction, CLOSE_SECONDS)
        self._close()

    def commit(self, messages: Sequence[tuple[int, bytes]], offsets: Mapping[Any, Any], generation: Any) -> None:
        """Sends the (partition, message) pairs and commits the input offsets, in one transaction.

        After a KafkaError, the transaction may or may not have been committed.
        """

        def transact() -> None:
            self._producer.begin_transaction()
            sent = [self._producer.send(self._topic, message, partition=partition) for partition, message in messages]
            if offsets:
                self._producer.send_offsets_to_transaction(offsets, generation)
            for future in sent:
                future.get(self._timeout_seconds)
            self._producer.commit_transaction()

        _call_with_timeout(transact, self._timeout_seconds)

    def _close(self) -> None:
        """Starts closing the producer. That finishes in the background, once its messages are sent or have expired."""
        with suppress(KafkaError):
            _call_with_timeout(partial(self._producer.close, MESSAGE_EXPIRY_SECONDS), CLOSE_SECONDS)


def _call_with_timeout(call: Callable[[], None], seconds: float) -> None:
    """Runs `call`, and raises KafkaTimeoutError if it takes longer than `seconds`.

    The call runs on a daemon thread, which is abandoned if it hangs. An executor's thread would block the exit.
    """
    done: Future[None] = Future()

    def run() -> None:
        try:
            call()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="transaction", daemon=True).start()
    try:
        done.result(seconds)
    except TimeoutError:
        raise KafkaTimeoutError(f"no answer to a transaction within {seconds:g} s") from None
