"""Owning the shards whose partitions the consumer group gives to this worker.

The cluster's own topic, with a partition for each shard.
"""

import logging
from collections import defaultdict
from contextlib import suppress
from uuid import uuid4

import msgspec
import numpy as np
from kafka import KafkaAdminClient
from kafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from kafka.errors import (
    InconsistentTopicIdError,
    KafkaError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)

from monitor.config.sections import Labels
from monitor.core.errors import UserError
from monitor.core.times import SECOND, now
from monitor.engine.schedule import LIVE_WITHIN
from monitor.ingest.kafka.connection import Polled, SourceCheckpoint
from monitor.ingest.kafka.messages import partitions_of
from monitor.ingest.kafka.reader import Reader
from monitor.join.codebook import Codebook
from monitor.join.records import prediction_dtype
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.membership import HEARTBEATS_IN_A_SESSION, Membership
from monitor.runtime.cluster.messages import MAX_MESSAGE_BYTES, ControlData, ShuffleMessage
from monitor.runtime.cluster.role import RETRY_SECONDS, Role
from monitor.runtime.cluster.shard import Shard
from monitor.store.cluster import Fenced
from monitor.store.database import Database
from monitor.store.logs import Offsets
from monitor.store.state import StateStore

CONFIGS = {"cleanup.policy": "delete", "max.message.bytes": str(MAX_MESSAGE_BYTES)}
"""Parcels have no key, so a broker whose default is to compact would refuse them."""

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
COMMIT_EVERY = SECOND
COMMIT_AT_BYTES = 16 << 20
GATHER_FOR_JOINS = 10
"""Each shard's commit has a fixed cost, so a busy worker gathers for this many times as long as its last join took."""
COMMITS_IN_A_SESSION = 6


def ensure_topic(terms: ClusterConfig) -> str:
    """Returns its id. Raises UserError if it is missing and may not be made, or does not fit."""
    name, shards = terms.topic, terms.cluster.shards
    with KafkaAdminClient(**terms.options(KafkaAdminClient)) as admin:
        [found] = admin.describe_topics([name])
        try:
            if found["error_code"] == UnknownTopicOrPartitionError.errno:
                with suppress(TopicAlreadyExistsError):
                    wanted = {"num_partitions": shards, "replication_factor": -1, "configs": CONFIGS}
                    admin.create_topics({name: wanted}, wait_for_metadata=True)
                [found] = admin.describe_topics([name])
            if found["error_code"]:
                raise for_code(found["error_code"])()
        except KafkaError as error:
            if error.retriable:
                raise
            raise UserError(
                f"Kafka will not make or show the topic {name} ({type(error).__name__}). Have it made, and allow this "
                f"client to read and write it: kafka-topics.sh --bootstrap-server {terms.kafka.servers[0]} --create "
                f"--topic {name} --partitions {shards}"
                + "".join(f" --config {key}={value}" for key, value in CONFIGS.items())
            ) from None
    if len(found["partitions"]) < shards:
        raise UserError(
            f"the topic {name} has {len(found['partitions'])} partitions, and needs one for each of the {shards} "
            "shards. Add the others, or name another as `cluster.topic`"
        )
    return str(found["topic_id"])


class ShardRunner(Role):
    """Shard 1 has partition 0, and so on. Other threads may read `shards` and `lag`."""

    doing = "join events"

    def __init__(self, terms: ClusterConfig) -> None:
        super().__init__(terms)
        self.shards: dict[int, Shard] = {}
        self.lag: Offsets = {}
        self._revision, self._join_took = -1, 0
        self._codebooks: dict[str, Codebook] = {}

    def _work(self) -> None:
        terms = self._terms
        self.shards, self.lag, self._revision = {}, {}, -1
        with terms.connect() as database:
            cluster = terms.charter(database).id
            topic_id = ensure_topic(terms)
            with Membership(terms, terms.topic, [terms.topic], StickyPartitionAssignor) as membership:
                while not self._stopping.is_set():
                    self._serve(cluster, topic_id, membership, database)

    def _serve(self, cluster: str, topic_id: str, membership: Membership, database: Database) -> None:
        """Returns when the shards to serve are others. During a rebalance it goes on, as a new claim would stop it."""
        terms, seat = self._terms, membership.seat
        self._follow_codebooks(database)
        database.rollback()
        if seat is None:
            self._stopping.wait(TICK_SECONDS)
            return
        mine = frozenset(key for key in seat.partitions if key.partition < terms.cluster.shards)
        self._claim(sorted(key.partition + 1 for key in mine), topic_id, database)
        positions = {(terms.topic, n - 1): shard.progress.position for n, shard in self.shards.items()}
        bookmark = SourceCheckpoint(
            {key: at for key, at in positions.items() if at is not None}, {terms.topic: topic_id}
        )
        kafka = terms.kafka.model_copy(update={"schema_registry": None})
        reader = Reader(kafka, {terms.topic: None}, bookmark, self._awake.set, only=mine)
        try:
            while not self._stopping.is_set() and (membership.seat or seat).partitions == seat.partitions:
                polls = self._gather(reader)
                if reader.missing or any(polled.bookmark.topic_ids[terms.topic] != topic_id for polled in polls):
                    raise InconsistentTopicIdError(f"the topic {terms.topic} was deleted")
                if self._follow_codebooks(database):
                    return
                if polls:
                    began = now()
                    self._join(cluster, polls, polls[-1].bookmark.lost - bookmark.lost)
                    self._join_took = now() - began
                    bookmark = polls[-1].bookmark
                database.commit()
                self.problem, self.lag = reader.failure, reader.lag
                self._require_progress()
                if len(self.shards) < len(mine):
                    # The group's word on that is about to come. If it does not, the claim was a stale one.
                    self._stopping.wait(
                        terms.cluster.session_timeout / HEARTBEATS_IN_A_SESSION / SECOND + RETRY_SECONDS
                    )
                    return
        finally:
            reader.stop()

    def _claim(self, numbers: list[int], topic_id: str, database: Database) -> None:
        self.shards = {number: shard for number, shard in self.shards.items() if number in numbers}
        for number in [number for number in numbers if number not in self.shards]:
            shard = Shard(database.of_shard(number), uuid4().hex, self._codebooks)
            if shard.progress.topic_id != topic_id:
                remade, shard.progress.topic_id = bool(shard.progress.topic_id), topic_id
                shard.take([], None, [ControlData(remade_as=topic_id)] if remade else [])
            database.commit()
            self.shards = self.shards | {number: shard}
        log.info("This worker has %s of the %s shards", len(numbers), self._terms.cluster.shards)

    def _gather(self, reader: Reader) -> list[Polled]:
        longest = min(self._terms.cluster.session_timeout // COMMITS_IN_A_SESSION, LIVE_WITHIN // 3)
        polls, size = list[Polled](), 0
        due = now() + min(max(COMMIT_EVERY, GATHER_FOR_JOINS * self._join_took), longest)
        while now() < due and size < COMMIT_AT_BYTES and not self._stopping.is_set():
            self._awake.wait(TICK_SECONDS)
            self._awake.clear()
            for polled in reader.take():
                polls.append(polled)
                size += sum(len(each) for part in polled.records for each in part.payloads if isinstance(each, bytes))
        return polls

    def _join(self, cluster: str, polls: list[Polled], lost: int) -> None:
        found: dict[int, list[ShuffleMessage]] = defaultdict(list)
        for records in (records for polled in polls for records in polled.records):
            for partition, payload in zip(partitions_of(records).tolist(), records.payloads, strict=True):
                if parcel := _opened(payload):
                    found[partition + 1] += [parcel] if parcel.cluster == cluster else []
                else:
                    lost += 1
        for number, shard in sorted(self.shards.items()):
            position = polls[-1].bookmark.offsets.get((self._terms.topic, number - 1))
            if lost or position != shard.progress.position:
                try:
                    shard.take(found[number], position, [ControlData(lost_parcels=lost)] if lost else [])
                    lost = 0
                except Fenced:
                    self.shards = {other: each for other, each in self.shards.items() if other != number}

    def _follow_codebooks(self, database: Database) -> bool:
        """After the parcels are read, so that it is as new as they are. Returns whether the shards were dropped."""
        terms, before = self._terms, self._join_settings
        if (revision := terms.charter(database).revision) != self._revision:
            self._codebooks = {name: terms.codebook(name, StateStore(database, name)) for name in terms.settings.models}
            self._revision = revision
        if changed := self._join_settings != before:
            self.shards = {}
        return changed

    @property
    def _join_settings(self) -> list[tuple[np.dtype, Labels]]:
        """What a shard is opened with."""
        return [(prediction_dtype(each.settings, each), each.settings.labels) for each in self._codebooks.values()]


def _opened(payload: object) -> ShuffleMessage | None:
    """None for what someone else has written to the topic."""
    try:
        return msgspec.msgpack.decode(payload, type=ShuffleMessage) if isinstance(payload, bytes) else None
    except msgspec.DecodeError:
        return None
