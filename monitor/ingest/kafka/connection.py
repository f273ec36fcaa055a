"""Polls the configured Kafka topics over one connection, starting from a checkpoint that the caller keeps.

Each poll gives `Records` for the decoder, the checkpoint just after them, and the watermark. The daemon commits that
checkpoint together with the state, which is how each event counts exactly once.
"""

import logging
from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import InconsistentTopicIdError, UnknownTopicOrPartitionError, for_code
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from monitor.config.settings import OWN_KAFKA_OPTIONS, KafkaSettings
from monitor.core.times import SECOND, WallClock
from monitor.ingest.batch import NO_TIME, Kind, Records
from monitor.ingest.kafka.messages import as_records, checked_batches
from monitor.ingest.kafka.registry import Registry
from monitor.ingest.kafka.watermarks import WatermarkTracker
from monitor.store.logs import Offsets

log = logging.getLogger(__name__)

RECORD_BATCH_SIZE = 20_000
MAX_BATCH_BYTES = 32 << 20
MAX_BATCH_WAIT = SECOND // 5
"""A batch ends at RECORD_BATCH_SIZE records, at MAX_BATCH_BYTES decompressed bytes, or after this long."""
MAX_POLL_RECORDS = 2000
"""The most records to take from the client at once.

The client itself limits a fetch by its compressed size, which says little about the memory that its records take.
"""
PROBE_EVERY = SECOND
"""How often to ask for the partitions' end offsets."""
DISCOVER_EVERY = 5 * SECOND
"""How often to look for new, deleted and recreated topics and partitions."""
TIMEOUT_MS = 10_000
_DEFAULT_OPTIONS = {
    "client_id": "model-monitor",
    "isolation_level": "read_committed",
    "bootstrap_timeout_ms": 5000,
    "request_timeout_ms": 15_000,
    "reconnect_backoff_max_ms": 1000,
    "max_partition_fetch_bytes": 4 << 20,
    "metrics_enabled": False,
}

Topics = Mapping[str, Kind | None]
"""The topics to read, each with the kind of its events.

The kind is None for a topic that is named only under a model's `predictions` or `outcomes`.
"""


@dataclass(frozen=True)
class SourceCheckpoint:
    """How far Kafka has been read."""

    offsets: Offsets = field(default_factory=dict)
    """The next offset to read, by topic and partition."""
    topic_ids: dict[str, str] = field(default_factory=dict)
    """Kafka's id of each topic, which changes if the topic is recreated. It is empty for a topic not found so far."""
    lost: int = 0
    """The number of records that Kafka deleted before they were read."""


@dataclass(frozen=True)
class Polled:
    """The result of one poll."""

    records: list[Records]
    checkpoint: SourceCheckpoint
    """The checkpoint just after these records."""
    watermark: int
    """Every record that arrived before this time is in this poll or an earlier one."""
    partitions: list[tuple[str, int]]
    """All partitions of the topics, including those that other workers read."""


def client_options(settings: KafkaSettings, client: Any) -> dict[str, Any]:
    """Return the configured options that a kafka-python client class, such as KafkaConsumer, accepts."""
    options = _DEFAULT_OPTIONS | settings.options | OWN_KAFKA_OPTIONS | {"bootstrap_servers": settings.servers}
    return {name: value for name, value in options.items() if name in client.DEFAULT_CONFIG}


class Connection:
    """Reads the partitions of some topics. After any error, close it and make a new one.

    It assigns partitions to itself and joins no consumer group, so producers may key their messages as they like.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Topics,
        checkpoint: SourceCheckpoint,
        clock: WallClock,
        registry: Registry | None,
        only: Set[tuple[str, int]] | None = None,
        keyed: Set[str] | None = None,
        on_disconnect: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """Connect to the brokers.

        If `only` is given, just the partitions in it are read. `keyed` has the topics whose message keys some model
        reads, by default all. `on_disconnect` is called, on the client's own thread, with the error that ends any
        socket.
        """
        self._settings = settings
        self._topics = dict(topics)
        self._checkpoint = checkpoint
        self._clock = clock
        self._registry = registry
        self._only = only
        self._keyed = topics.keys() if keyed is None else keyed
        self._all_partitions: list[tuple[str, int]] = []
        self._discovered_at = self._probed_at = 0
        self._last_record_bytes = MAX_BATCH_BYTES
        self.watermarks: WatermarkTracker[TopicPartition] = WatermarkTracker()
        self.missing: list[str] = []
        """The topics that do not exist."""
        network = partial(_network_client, on_disconnect)
        with ExitStack() as clients:
            self._admin, self._consumer = (
                clients.enter_context(client(**client_options(settings, client) | {"kafka_client": network}))
                for client in (KafkaAdminClient, KafkaConsumer)
            )
            self._clients = clients.pop_all()

    def close(self) -> None:
        self._clients.close()

    def poll(self) -> Polled:
        """Read the next batch, which may be empty. Partitions that are too far ahead of the slowest are paused."""
        if self._clock.now() >= self._discovered_at + DISCOVER_EVERY:
            self._discover()
        if self._clock.now() >= self._probed_at + PROBE_EVERY:
            self._probe_ends()
        ahead = self.watermarks.ahead
        self._consumer.pause(*ahead)
        self._consumer.resume(*self._consumer.paused() - ahead)
        records = self._read_records()
        if records:
            self._check_topic_ids([part.topic for part in records])
        self._checkpoint = replace(self._checkpoint, offsets=self._checkpoint.offsets | self.watermarks.positions)
        return Polled(records, self._checkpoint, self.watermarks.watermark, self._all_partitions)

    def start_checkpoint(self) -> SourceCheckpoint:
        """Return the checkpoint at which reading would begin, without reading any record."""
        self._discover()
        return replace(self._checkpoint, offsets=self._checkpoint.offsets | self.watermarks.positions)

    def publish(self, offsets: Offsets) -> None:
        """Set the consumer group's offsets. They are for tools that show lag, and the daemon never reads them."""
        assigned = {
            key: OffsetAndMetadata(offsets[key], metadata="", leader_epoch=-1)
            for key in self.watermarks.positions
            if key in offsets
        }
        if not assigned:
            return
        for error in self._admin.alter_group_offsets(self._settings.group, assigned).values():
            if error.errno:
                raise error

    def _check_topic_ids(self, names: list[str | None]) -> None:
        """Raise if a topic was recreated.

        The client fetches by topic name, so it may have applied the old topic's offset to the new topic.
        """
        for topic in self._admin.describe_topics(names):
            if not topic["error_code"] and str(topic.get("topic_id")) != self._checkpoint.topic_ids[topic["name"]]:
                raise InconsistentTopicIdError(f"topic {topic['name']} was made again")

    def _discover(self) -> None:
        """Update the assignment for topics that were created, given more partitions, deleted or recreated."""
        self._discovered_at = self._clock.now()
        old_ids, ids, partitions = self._checkpoint.topic_ids, {}, set()
        for topic in self._admin.describe_topics(list(self._topics)):
            name, error = topic["name"], for_code(topic["error_code"])
            if error.errno and error is not UnknownTopicOrPartitionError:
                raise error(f"topic {name}")
            ids[name] = old_ids.get(name, "") if error.errno else str(topic.get("topic_id"))
            partitions |= {TopicPartition(name, partition["partition_index"]) for partition in topic["partitions"]}
        self.missing = sorted(self._topics.keys() - {partition.topic for partition in partitions})
        self._all_partitions = sorted(partitions)
        assigned = partitions if self._only is None else partitions & self._only

        recreated = {name for name in ids if old_ids.get(name) not in (None, "", ids[name])}
        for name in recreated:
            log.warning("The topic %s was deleted and made again; reading it from its start", name)
        offsets = {key: offset for key, offset in self._checkpoint.offsets.items() if key[0] not in recreated}
        self._checkpoint = replace(self._checkpoint, offsets=offsets, topic_ids=old_ids | ids)

        for gone in self.watermarks.positions.keys() - {key for key in assigned if key.topic not in recreated}:
            self.watermarks.drop(gone)
        if assigned != self.watermarks.positions.keys() or assigned != self._consumer.assignment():
            self._consumer.assign(list(assigned))
            self._start_partitions(list(assigned - self.watermarks.positions.keys()), old_ids.keys())
            for key, position in self.watermarks.positions.items():
                self._consumer.seek(key, position)
            self._probe_ends()

    def _start_partitions(self, partitions: list[TopicPartition], known_topics: Set[str]) -> None:
        """Start each partition at its offset in the checkpoint, or at its beginning if that offset is gone.

        The setting `kafka.start` applies only to a topic that was never looked for before. A topic or a partition that
        appears later is read whole.
        """
        if not partitions:
            return
        firsts = self._consumer.beginning_offsets(partitions, TIMEOUT_MS)
        ends = self._consumer.end_offsets(partitions, TIMEOUT_MS)
        starts = firsts | self._configured_starts([key for key in partitions if key.topic not in known_topics], ends)
        for key in partitions:
            position = self._checkpoint.offsets.get(key, starts[key])
            if position < firsts[key]:
                log.error("Kafka deleted %s records of %s[%s] before they were read", firsts[key] - position, *key)
                self._checkpoint = replace(self._checkpoint, lost=self._checkpoint.lost + firsts[key] - position)
            elif position > ends[key]:
                log.warning("%s[%s] now ends before the stored offset; reading it from its start", *key)
            self.watermarks.start(key, position if firsts[key] <= position <= ends[key] else firsts[key])

    def _configured_starts(self, partitions: list[TopicPartition], ends: Offsets) -> Offsets:
        """Return the offsets that `kafka.start` asks for, or an empty mapping for `earliest`."""
        start = self._settings.start
        if start == "earliest" or not partitions:
            return {}
        if start == "latest":
            return {key: ends[key] for key in partitions}
        start_ms = max(self._clock.now() - start, 0) // 1000
        by_time = self._consumer.offsets_for_times(dict.fromkeys(partitions, start_ms), TIMEOUT_MS)
        return {key: min(by_time[key].offset, ends[key]) if by_time[key] else ends[key] for key in partitions}

    def _probe_ends(self) -> None:
        self._probed_at = self._clock.now()
        partitions = list(self.watermarks.positions)
        ends = self._consumer.end_offsets(partitions, TIMEOUT_MS) if partitions else {}
        self.watermarks.note_ends(ends, self._probed_at)

    def _read_messages(self) -> dict[TopicPartition, list[Any]]:
        """Poll the client until a batch is full or its time is up."""
        by_partition: dict[TopicPartition, list[Any]] = {}
        count, deadline = 0, self._clock.now() + MAX_BATCH_WAIT
        # Reaching the budget's limit discards what was fetched, so the loop stops at half of the limit.
        with checked_batches(2 * MAX_BATCH_BYTES) as budget:
            while (
                count < RECORD_BATCH_SIZE
                and budget.used < MAX_BATCH_BYTES
                and (wait := deadline - self._clock.now()) > 0
            ):
                limit = min(RECORD_BATCH_SIZE - count, MAX_POLL_RECORDS, MAX_BATCH_BYTES // self._last_record_bytes + 1)
                for key, messages in self._consumer.poll(wait / 1000, limit).items():
                    by_partition.setdefault(key, []).extend(messages)
                    count += len(messages)
                    self._last_record_bytes = max(messages[-1].serialized_value_size, 1)
        return by_partition

    def _read_records(self) -> list[Records]:
        """Read a batch and advance the watermarks. Returns one `Records` for each topic that had messages."""
        by_partition = self._read_messages()
        wall, times = self._clock.now(), {}
        # The consumer's position, its next offset, also moves past transaction markers and aborted records, which no
        # poll returns.
        for key, previous in self.watermarks.positions.items():
            messages = by_partition.get(key, [])
            position = max(
                self._consumer.position(key, timeout_ms=0) or 0, messages[-1].offset + 1 if messages else previous
            )
            if messages:
                times_ms = np.array([message.timestamp for message in messages], np.int64).clip(0, wall // 1000 + 1)
                times[key] = self.watermarks.note_records(key, position, times_ms * 1000, wall)
            else:
                self.watermarks.note_read(key, position)
        by_topic = []
        for topic, kind in self._topics.items():
            if keys := [key for key in times if key.topic == topic]:
                messages = [message for key in keys for message in by_partition[key]]
                arrivals, read_at = map(np.concatenate, zip(*(times[key] for key in keys), strict=True))
                records = as_records(topic, kind, messages, self._registry, topic in self._keyed)
                # An arrival equal to `wall` was filled in for a record without a usable Kafka timestamp.
                newest = int(arrivals[arrivals != wall].max(initial=NO_TIME))
                by_topic.append(replace(records, arrivals=arrivals, read_at=read_at, newest_record_time=newest))
        return by_topic


def _network_client(on_disconnect: Callable[[Exception], None], **options: Any) -> Any:
    """Build kafka-python's network client, for its option `kafka_client`, so that it reports why sockets close.

    The client retries a refused password or certificate until its time is up, and then raises a bare timeout.
    """
    selector = NetworkSelector(**options)
    return KafkaNetClient(selector, _ReportingManager(on_disconnect, selector, **options))


class _ReportingManager(KafkaConnectionManager):  # type: ignore[misc]
    """Subscribes a callback to the failure of each broker connection."""

    def __init__(self, on_disconnect: Callable[[Exception], None], selector: Any, /, **options: Any) -> None:
        self._on_disconnect = on_disconnect
        self._subscribed: WeakSet[Any] = WeakSet()
        super().__init__(selector, **options)

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        connection = super().get_connection(*args, **kwargs)
        if connection not in self._subscribed:
            self._subscribed.add(connection)
            connection.close_future.add_errback(self._on_disconnect)
        return connection
