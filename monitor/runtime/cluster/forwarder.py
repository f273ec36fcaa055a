"""Reads a worker's share of the input, decodes and encodes it, and shuffles it to the shards by id or by unit.

The shuffle messages and the input offsets are committed in one Kafka transaction, so each event is forwarded exactly
once. Events that are posted over HTTP go the same way, and their request is answered once Kafka has them.
"""

from collections.abc import Callable, Set
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.errors import KafkaError

from monitor.core.times import MIN_TIME, SECOND, WallClock, monotonic_us
from monitor.engine.counts import Answer
from monitor.ingest.batch import Batch, Records, Reject
from monitor.ingest.decoder import Decoder, keyed_topics, reads_calls
from monitor.ingest.kafka.client import TIMEOUT_MS
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.ingest.kafka.reader import Reader
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.kafka import Assignment, Membership, TransactionalProducer
from monitor.runtime.cluster.messages import ControlData, WatermarkMessage, shuffle_messages
from monitor.runtime.cluster.role import RETRY_SECONDS, Role
from monitor.runtime.cluster.shared_encoder import SharedEncoder
from monitor.runtime.daemon.bookmarks import Bookmarks
from monitor.runtime.daemon.checkpoints import CheckpointStore
from monitor.runtime.daemon.clock import max_event_time
from monitor.runtime.daemon.commands import CommandQueue, Post, Unavailable, refuse
from monitor.store.cluster import min_shard_watermark
from monitor.store.database import Database
from monitor.store.logs import Offsets
from monitor.store.state import StateStore

T = TypeVar("T")
TICK_SECONDS = 0.1
SEND_EVERY = SECOND
SEND_AT_EVENTS = 40_000
"""A transaction has a fixed cost, so Kafka's input is batched for SEND_EVERY, or up to this many events. An HTTP
request is sent at once."""
_STOPPING = "The worker is stopping or reloading. Send the events again"


class InputPartitions:
    """Reads one assignment of input partitions, from where their last owner's transactions left off.

    If what `take` returned is not committed, drop this object.
    """

    def __init__(
        self,
        config: ClusterConfig,
        cluster_id: str,
        assignment: Assignment,
        database: Database,
        clock: WallClock,
        wake: Callable[[], None],
    ) -> None:
        self.assignment = assignment
        self._cluster_id = cluster_id
        self._checkpoint = self._resume(config, database)
        topics, keyed = config.settings.topics, keyed_topics(config.settings)
        self.reader = Reader(
            config.kafka,
            topics,
            self._checkpoint,
            clock,
            wake,
            assignment.partitions,
            MIN_TIME,
            keyed,
            has_calls=reads_calls(config.settings),
        )

    @property
    def offsets(self) -> dict[TopicPartition, OffsetAndMetadata]:
        """The offsets to commit. The metadata of each has the cluster's id and the topic's id."""
        ids, positions = self._checkpoint.topic_ids, self._checkpoint.offsets
        read = [key for key in self.assignment.partitions if key in positions]
        return {
            key: OffsetAndMetadata(positions[key], f"{self._cluster_id} {ids[key.topic]}", leader_epoch=-1)
            for key in read
        }

    def take(self) -> tuple[list[Records], ControlData, WatermarkMessage | None]:
        """Returns the records that were read since the last call, the progress that they make, and the watermark."""
        polls, before = self.reader.take(), self._checkpoint
        if not polls:
            return [], ControlData(), None
        self._checkpoint = after = polls[-1].checkpoint
        own = [key for key in polls[-1].partitions if key in self.assignment.partitions]
        moved = [(key, after.offsets[key]) for key in own if after.offsets[key] != before.offsets.get(key)]
        # Report only the topic ids that are certain: this reader may not have noticed that another topic was remade.
        read = {topic for (topic, _), _ in moved}
        ids = {name: id_ for name, id_ in after.topic_ids.items() if name in read or id_ != before.topic_ids.get(name)}
        control = ControlData(offsets=moved, topic_ids=ids, lost_records=after.lost - before.lost)
        watermark = WatermarkMessage(own, polls[-1].partitions, polls[-1].watermark)
        return [records for polled in polls for records in polled.records], control, watermark

    def _resume(self, config: ClusterConfig, database: Database) -> SourceCheckpoint:
        """Returns the offsets from which to read.

        If this cluster has committed a partition's offset to the consumer group, that offset is used. Otherwise the
        evaluator's copy in the database is used.
        """
        stored = CheckpointStore(database, StateStore(database)).latest
        database.rollback()
        # A consumer of committed records waits here for a transaction that is still open.
        options = {"group_id": config.kafka.group, "isolation_level": "read_committed"}
        with KafkaConsumer(**config.client_options(KafkaConsumer) | options) as consumer:
            timeout_ms = config.timeout_ms + TIMEOUT_MS
            committed = {
                key: consumer.committed(key, metadata=True, timeout_ms=timeout_ms) for key in self.assignment.partitions
            }
        ours = {key: at for key, at in committed.items() if at and at.metadata.startswith(self._cluster_id)}
        ids = stored.topic_ids | {key.topic: at.metadata.partition(" ")[2] for key, at in ours.items()}
        offsets = {key: at for key, at in stored.offsets.items() if stored.topic_ids.get(key[0]) == ids.get(key[0])}
        return SourceCheckpoint(offsets | {key: at.offset for key, at in ours.items()}, ids)


@dataclass
class KafkaStatus:
    """The result of the forwarder's last attempt to use Kafka."""

    problem: str | None = None
    lag: Offsets = field(default_factory=dict)


class Forwarder(Role):
    """Gathers a batch, and sends it in one transaction. Other threads may read `kafka_status` and `forwarded`."""

    name = "forward events"

    def __init__(self, config: ClusterConfig, clock: WallClock) -> None:
        super().__init__(config, clock)
        self.kafka_status = KafkaStatus()
        self.forwarded = 0
        self._removed: dict[str, Set[str]] = {}  # as in `EventRouter`
        self._decoder = Decoder(config.settings.models)
        self._requests: CommandQueue[Callable[[Post], Any]] = CommandQueue(self._awake.set)
        self._replies: dict[Future[Any], Any] = {}  # held back until Kafka has the requests' events
        self._batch = Batch()
        self._inputs: InputPartitions | None = None
        self._transactional_id = f"{config.kafka.group}-{uuid4().hex}"

    def accept(self, request: Callable[[Post], T]) -> Future[T]:
        """Runs a request that posts events. The future gets its result once Kafka has the events."""
        if problem := self.problem or (self._stopping.is_set() and _STOPPING):
            raise Unavailable(problem)
        return self._requests.add(request)

    def _run(self) -> None:
        super()._run()
        self._requests.close(_STOPPING)
        self._refuse_requests(_STOPPING)

    def _work(self) -> None:
        config = self._config
        with config.connect() as database:
            cluster_id, group = config.agreed_metadata(database).id, config.kafka.group
            with Membership(config, group, config.settings.topics, RoundRobinPartitionAssignor) as membership:
                while not self._stopping.is_set():
                    assignment = membership.assignment
                    try:
                        self._forward(cluster_id, membership, database)
                    except KafkaError as error:
                        # A rebalance aborts the transaction under way, and does not count as a failure. The worker
                        # stays in the consumer group, since leaving it would cause another rebalance.
                        self._refuse_requests(f"Kafka did not take the events: {error}")
                        if self._inputs is None or self._inputs.assignment is membership.assignment is assignment:
                            self._fail(error)
                            self._require_progress()
                            self._stopping.wait(RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        self.kafka_status = KafkaStatus(self.problem if isinstance(error, KafkaError) else self.kafka_status.problem)
        self._refuse_requests(str(self.problem))

    def _forward(self, cluster_id: str, membership: Membership, database: Database) -> None:
        config, encoder = self._config, SharedEncoder(self._config, database)
        self._inputs, self._batch = None, Batch()
        self._load_removed_models(database)
        with TransactionalProducer(config, self._transactional_id) as producer, ExitStack() as reading:
            while not self._stopping.is_set():
                if (assignment := membership.assignment) is not (self._inputs and self._inputs.assignment):
                    reading.close()
                    if assignment:
                        self._inputs = InputPartitions(
                            config, cluster_id, assignment, database, self._clock, self._awake.set
                        )
                        reading.callback(self._inputs.reader.stop)
                    else:
                        self._inputs = None
                control, watermark = self._gather()
                batch, self._batch = self._batch, Batch()
                if assignment is not membership.assignment and not self._replies:
                    continue
                if self._inputs:
                    self._inputs.reader.peer_watermark = min_shard_watermark(database)
                control.rejects, control.skipped = batch.rejects, batch.skipped
                revision, encoded = encoder.revision, encoder.encode(batch)
                if encoder.revision != revision:
                    self._load_removed_models(database)
                messages = list(shuffle_messages(cluster_id, config.cluster.shards, encoded, control, watermark))
                # Offsets are committed even if they have not moved. The broker refuses those of a worker that has lost
                # its partitions, and that keeps the worker's watermark from reaching the shards.
                offsets = self._inputs.offsets if self._inputs else {}
                producer.commit(messages, offsets, assignment and assignment.generation)
                self.forwarded += batch.count
                self._reply()
                self._require_progress()

    def _load_removed_models(self, database: Database) -> None:
        """Tells the decoder of the removed models, which the evaluator stores with a new revision of the codebooks."""
        removed = StateStore(database).load("bookmarks", Bookmarks()).removed_beside
        database.commit()
        if removed != self._removed:
            self._removed, self._decoder = removed, Decoder(self._config.settings.models, removed)

    def _gather(self) -> tuple[ControlData, WatermarkMessage | None]:
        """Fills the batch until it is due to be sent, and returns the input's progress and its latest watermark."""
        control, watermark, due = ControlData(), None, monotonic_us() + SEND_EVERY
        while not (
            self._replies or monotonic_us() >= due or self._batch.count >= SEND_AT_EVENTS or self._stopping.is_set()
        ):
            self._awake.wait(TICK_SECONDS)
            self._awake.clear()
            requests = self._requests.take()
            # All the requests are listed before any runs, so that all get an answer if one of them raises.
            self._replies = dict.fromkeys(requests)
            for future, request in requests.items():
                self._replies[future] = request(self._post)
            if self._inputs:
                parts, progress, newer = self._inputs.take()
                for records in parts:
                    self._batch.extend(self._decoder.decode(records, max_event_time(self._clock)))
                control.offsets += progress.offsets
                control.topic_ids |= progress.topic_ids
                control.lost_records += progress.lost_records
                watermark = newer or watermark
        return control, watermark

    def _post(self, records: Records) -> tuple[Answer, list[Reject]]:
        """Adds one HTTP request's events to the batch, and returns the counts and rejects for the reply.

        Only the shards can detect a duplicate or late event, so the reply counts every valid event as accepted.
        """
        records = replace(records, arrivals=np.full(len(records.payloads), self._clock.now()))
        batch = self._decoder.decode(records, max_event_time(self._clock))
        self._batch.extend(batch)
        others = {"rejected": len(batch.rejects), "skipped": batch.skipped}
        return Answer().add({"accepted": batch.count - sum(others.values()), **others}, batch.rejects), batch.rejects

    def _reply(self) -> None:
        """Updates the status after a transaction, and answers the requests that were in it."""
        reader = self._inputs and self._inputs.reader
        self.kafka_status = KafkaStatus(reader.failure, reader.lag) if reader else KafkaStatus()
        self.problem = self.kafka_status.problem
        while self._replies:
            future, result = self._replies.popitem()
            future.set_result(result)

    def _refuse_requests(self, reason: str) -> None:
        refuse([*self._replies, *self._requests.take()], reason)
        self._replies = {}
