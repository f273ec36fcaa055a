"""Runs the shards that this worker owns.

The cluster's topic has one partition for each shard, and a consumer group assigns those partitions to the workers.
Shards are numbered from 1, so shard 1 reads partition 0. One database commit covers all of a worker's shards.
"""

import logging
from collections import Counter, defaultdict
from uuid import uuid4

import msgspec
import numpy as np
from kafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from kafka.errors import InconsistentTopicIdError

from monitor.config.sections import Labels
from monitor.core.times import SECOND, WallClock, monotonic_us
from monitor.engine.schedule import LIVE_WITHIN
from monitor.ingest.kafka.connection import Polled, SourceCheckpoint
from monitor.ingest.kafka.messages import partitions_of
from monitor.ingest.kafka.reader import Reader
from monitor.join.codebook import Codebook
from monitor.join.records import prediction_dtype
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.kafka import HEARTBEATS_PER_SESSION, Membership, ensure_topic
from monitor.runtime.cluster.messages import ControlData, ShuffleMessage
from monitor.runtime.cluster.role import RETRY_SECONDS, Role
from monitor.runtime.cluster.shard import Shard
from monitor.store.cluster import Fenced
from monitor.store.database import Database
from monitor.store.logs import Offsets
from monitor.store.state import StateStore

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
COMMIT_EVERY = SECOND
COMMIT_AT_BYTES = 16 << 20
GATHER_PER_JOIN = 10
"""Each shard's commit has a fixed cost, so a busy worker collects messages for this many times as long as it took to
join the previous ones."""
MIN_COMMITS_PER_SESSION = 6
"""The database ends a connection that is idle for a session timeout, so gathering must end well before that."""


class ShardRunner(Role):
    """Feeds this worker's shards from the cluster's topic. Other threads may read its public attributes."""

    name = "join events"

    def __init__(self, config: ClusterConfig, clock: WallClock) -> None:
        super().__init__(config, clock)
        self.shards: dict[int, Shard] = {}
        self.lag: Offsets = {}
        self.index_rebuilds: Counter[str] = Counter()  # by reason
        self._revision, self._last_join_duration = -1, 0  # a revision of -1 means that no codebooks are loaded
        self._codebooks: dict[str, Codebook] = {}

    def _work(self) -> None:
        config = self._config
        self.shards, self.lag, self._revision = {}, {}, -1
        with config.connect() as database:
            database.index_folder.rebuilds = self.index_rebuilds
            cluster_id = config.agreed_metadata(database).id
            topic_id = ensure_topic(config)
            with Membership(config, config.topic, [config.topic], StickyPartitionAssignor) as membership:
                while not self._stopping.is_set():
                    self._serve(cluster_id, topic_id, membership, database)

    def _serve(self, cluster_id: str, topic_id: str, membership: Membership, database: Database) -> None:
        """Joins events and commits them, until the set of shards changes.

        The shards keep working during a rebalance. That is safe, because a new owner's claim fences this worker out.
        """
        config, assignment = self._config, membership.assignment
        self._reload_codebooks(database)
        database.rollback()
        if assignment is None:
            self._stopping.wait(TICK_SECONDS)
            return
        partitions = frozenset(key for key in assignment.partitions if key.partition < config.cluster.shards)
        self._claim(sorted(key.partition + 1 for key in partitions), topic_id, database)
        positions = {(config.topic, number - 1): shard.progress.position for number, shard in self.shards.items()}
        offsets = {key: position for key, position in positions.items() if position is not None}
        checkpoint = SourceCheckpoint(offsets, {config.topic: topic_id})
        kafka = config.kafka.model_copy(update={"schema_registry": None})
        reader = Reader(kafka, {config.topic: None}, checkpoint, self._clock, self._awake.set, only=partitions)
        try:
            while (
                not self._stopping.is_set()
                and (membership.assignment or assignment).partitions == assignment.partitions
            ):
                polls = self._gather(reader)
                if reader.missing or any(polled.checkpoint.topic_ids[config.topic] != topic_id for polled in polls):
                    raise InconsistentTopicIdError(f"the topic {config.topic} was deleted")
                # The codebooks are reloaded after the messages are read, so that they are as new as the messages.
                if self._reload_codebooks(database):
                    return
                if polls:
                    began = monotonic_us()
                    self._join(cluster_id, polls, polls[-1].checkpoint.lost - checkpoint.lost)
                    self._last_join_duration = monotonic_us() - began
                    checkpoint = polls[-1].checkpoint
                database.commit()
                self.problem, self.lag = reader.failure, reader.lag
                self._require_progress()
                if len(self.shards) < len(partitions):
                    # A shard was fenced, so a rebalance should come with the next heartbeat. If none comes, the other
                    # worker's claim was stale, and the shard is claimed again.
                    heartbeat_seconds = config.cluster.session_timeout / HEARTBEATS_PER_SESSION / SECOND
                    self._stopping.wait(heartbeat_seconds + RETRY_SECONDS)
                    return
        finally:
            reader.stop()

    def _claim(self, numbers: list[int], topic_id: str, database: Database) -> None:
        """Keeps exactly the shards with these numbers, and loads those that are new to this worker."""
        self.shards = {number: shard for number, shard in self.shards.items() if number in numbers}
        for number in [number for number in numbers if number not in self.shards]:
            settings, part = self._config.settings, database.for_shard(number)
            shard = Shard(part, uuid4().hex, self._codebooks, settings.rows_disk, settings.files.suspended)
            if shard.progress.topic_id != topic_id:
                is_remade, shard.progress.topic_id = bool(shard.progress.topic_id), topic_id
                shard.process([], None, [ControlData(remade_as=topic_id)] if is_remade else [])
            database.commit()
            # A new dict, since another thread may be iterating over the old one.
            self.shards = self.shards | {number: shard}
        # This machine may have index files of shards that have moved, or from before a `forget`.
        database.index_folder.needs_sweep = True
        database.commit()
        log.info("This worker has %s of the %s shards", len(numbers), self._config.cluster.shards)

    def _gather(self, reader: Reader) -> list[Polled]:
        """Collects messages until the next commit is due."""
        max_wait = min(self._config.cluster.session_timeout // MIN_COMMITS_PER_SESSION, LIVE_WITHIN // 3)
        due = monotonic_us() + min(max(COMMIT_EVERY, GATHER_PER_JOIN * self._last_join_duration), max_wait)
        polls, size = list[Polled](), 0
        while monotonic_us() < due and size < COMMIT_AT_BYTES and not self._stopping.is_set():
            self._awake.wait(TICK_SECONDS)
            self._awake.clear()
            for polled in reader.take():
                polls.append(polled)
                payloads = (payload for records in polled.records for payload in records.payloads)
                size += sum(len(payload) for payload in payloads if isinstance(payload, bytes))
        return polls

    def _join(self, cluster_id: str, polls: list[Polled], lost: int) -> None:
        """Hands each shard its messages. `lost` counts the messages that Kafka deleted before they were read."""
        by_shard: dict[int, list[ShuffleMessage]] = defaultdict(list)
        for records in (records for polled in polls for records in polled.records):
            for partition, payload in zip(partitions_of(records).tolist(), records.payloads, strict=True):
                if (message := _decode(payload)) is None:
                    lost += 1
                elif message.cluster_id == cluster_id:
                    by_shard[partition + 1].append(message)
        for number, shard in sorted(self.shards.items()):
            position = polls[-1].checkpoint.offsets.get((self._config.topic, number - 1))
            if lost or position != shard.progress.position:
                try:
                    shard.process(by_shard[number], position, [ControlData(lost_messages=lost)] if lost else [])
                    lost = 0
                except Fenced:
                    self.shards = {other: kept for other, kept in self.shards.items() if other != number}

    def _reload_codebooks(self, database: Database) -> bool:
        """Loads the codebooks' latest revision, and returns whether the loaded shards were dropped.

        They are dropped, to be loaded again, if the layout of the records or the `labels` settings have changed.
        """
        config, before = self._config, self._join_settings
        if (revision := config.agreed_metadata(database).revision) != self._revision:
            models = config.settings.models
            self._codebooks = {name: config.load_codebook(name, StateStore(database, name)) for name in models}
            self._revision = revision
        if has_changed := self._join_settings != before:
            self.shards = {}
        return has_changed

    @property
    def _join_settings(self) -> list[tuple[np.dtype, Labels]]:
        """The parts of the codebooks that a loaded shard depends on."""
        return [
            (prediction_dtype(codebook.settings, codebook), codebook.settings.labels)
            for codebook in self._codebooks.values()
        ]


def _decode(payload: object) -> ShuffleMessage | None:
    """Returns None for a message that some other program wrote to the topic."""
    try:
        return msgspec.msgpack.decode(payload, type=ShuffleMessage) if isinstance(payload, bytes) else None
    except msgspec.DecodeError:
        return None
