"""Polls the configured Kafka topics over one connection, starting from a checkpoint that the caller keeps.

Each poll gives `Records` for the decoder, the checkpoint just after them, and the watermark. The daemon commits that
checkpoint together with the state, which is how each event counts exactly once.
"""

import logging
from collections import Counter
from collections.abc import Callable, Container, Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np

from monitor.config.kafka import KafkaSettings
from monitor.core.errors import UserError
from monitor.core.times import SECOND, WallClock
from monitor.ingest.batch import NO_TIME, Kind, Records
from monitor.ingest.kafka.client import Client, ClientError, Messages, Partition
from monitor.ingest.kafka.kafka_python import KafkaPythonClient
from monitor.ingest.kafka.login import login_for
from monitor.ingest.kafka.messages import as_records
from monitor.ingest.kafka.registry import Registry
from monitor.ingest.kafka.watermarks import WatermarkTracker
from monitor.store.logs import Offsets

log = logging.getLogger(__name__)

RECORD_BATCH_SIZE = 20_000
MAX_BATCH_BYTES = 32 << 20
MAX_BATCH_WAIT = SECOND // 5
"""A batch ends at RECORD_BATCH_SIZE records, at MAX_BATCH_BYTES decompressed bytes, or after this long."""
MAX_BATCH_BYTES_OF_CALLS = 2 << 20
"""Takes the place of MAX_BATCH_BYTES where a message may hold many events, each of which may be only a few bytes."""
PROBE_EVERY = SECOND
"""How often to ask for the partitions' end offsets."""
DISCOVER_EVERY = 5 * SECOND
"""How often to look for new, deleted and recreated topics and partitions."""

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
    start_times: dict[str, int] = field(default_factory=dict)
    """For some topics, a time to skip forward to, in place of `kafka.start`. The first poll does that, and clears this.

    Each partition then starts at its offset or at its first record of this Kafka timestamp, whichever is further.
    """
    lost_by_topic: Counter[str] = field(default_factory=Counter)
    """What this reader has added to `lost`."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """By topic, the number of records after `offsets` that `start_times` has skipped."""

    def of_topics(self, topics: Container[str]) -> "SourceCheckpoint":
        """Return the offsets and ids of some topics alone."""
        offsets = {key: offset for key, offset in self.offsets.items() if key[0] in topics}
        return SourceCheckpoint(offsets, {name: each for name, each in self.topic_ids.items() if name in topics})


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
    size: int = 0
    """The bytes of the records' values."""


def client_class(settings: KafkaSettings) -> Callable[[KafkaSettings], Client]:
    """Return the client that `kafka.client` names. Raises UserError if it or its login lacks a library."""
    login_for(settings)
    if settings.client == "kafka-python":
        return KafkaPythonClient
    try:
        from monitor.ingest.kafka.confluent import ConfluentClient
    except ImportError:
        raise UserError(
            "`kafka.client: confluent` needs the extra `confluent`: pip install '.[confluent]' in the project."
        ) from None
    return ConfluentClient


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
        has_calls: bool = False,
    ) -> None:
        """Connect to the brokers. This and every other method raise ClientError if Kafka cannot be read.

        If `only` is given, just the partitions in it are read. `keyed` has the topics whose message keys some model
        reads, by default all. `has_calls` says that a message may hold many events.
        """
        self._settings = settings
        self._topics = dict(topics)
        self._checkpoint = checkpoint
        self._clock = clock
        self._registry = registry
        self._only = only
        self._max_bytes = MAX_BATCH_BYTES_OF_CALLS if has_calls else MAX_BATCH_BYTES
        self._keyed = topics.keys() if keyed is None else keyed
        self._all_partitions: list[tuple[str, int]] = []
        self._discovered_at = self._probed_at = 0
        self.watermarks: WatermarkTracker[Partition] = WatermarkTracker()
        self.missing: list[str] = []
        """The topics that do not exist."""
        self._client = client_class(settings)(settings)

    def close(self) -> None:
        self._client.close()

    def poll(self) -> Polled:
        """Read the next batch, which may be empty. Partitions that are too far ahead of the slowest are paused."""
        if self._clock.now() >= self._discovered_at + DISCOVER_EVERY:
            self._discover()
        if self._clock.now() >= self._probed_at + PROBE_EVERY:
            self._probe_ends()
        self._client.pause(self.watermarks.ahead)
        fetched = self._client.fetch(RECORD_BATCH_SIZE, self._max_bytes, MAX_BATCH_WAIT)
        if fetched:
            self._check_topic_ids({key.topic for key in fetched})
        records, size = self._advance(fetched), sum(messages.size for messages in fetched.values())
        self._checkpoint = replace(self._checkpoint, offsets=self._offsets)
        return Polled(records, self._checkpoint, self.watermarks.watermark, self._all_partitions, size)

    def start_checkpoint(self) -> SourceCheckpoint:
        """Return the checkpoint at which reading would begin, without reading any record."""
        self._discover()
        return replace(self._checkpoint, offsets=self._offsets)

    def publish(self, offsets: Offsets) -> None:
        """Set the consumer group's offsets. They are for tools that show lag, and the daemon never reads them."""
        if assigned := {key: offsets[key] for key in self.watermarks.positions if key in offsets}:
            self._client.publish(assigned)

    @property
    def _offsets(self) -> Offsets:
        """The checkpoint's offsets, moved on to the present positions."""
        return {**self._checkpoint.offsets, **dict(self.watermarks.positions.items())}

    def _check_topic_ids(self, names: Set[str]) -> None:
        """Raise if a topic was recreated.

        The client fetches by topic name, so it may have applied the old topic's offset to the new topic.
        """
        for name, topic in self._client.describe(names).items():
            if topic.id != self._checkpoint.topic_ids[name]:
                raise ClientError(f"topic {name} was recreated")

    def _discover(self) -> None:
        """Update the assignment for topics that were created, given more partitions, deleted or recreated."""
        self._discovered_at = self._clock.now()
        old_ids, found = self._checkpoint.topic_ids, self._client.describe(self._topics)
        ids = {name: found[name].id if name in found else old_ids.get(name, "") for name in self._topics}
        partitions = {Partition(name, number) for name, topic in found.items() for number in topic.partitions}
        self.missing = sorted(self._topics.keys() - {partition.topic for partition in partitions})
        self._all_partitions = sorted(partitions)
        assigned = {key for key in partitions if self._only is None or key in self._only}

        recreated = {name for name in ids if old_ids.get(name) not in (None, "", ids[name])}
        for name in recreated:
            log.warning("The topic %s was deleted and recreated; reading it from its start", name)
        offsets = {key: offset for key, offset in self._checkpoint.offsets.items() if key[0] not in recreated}
        self._checkpoint = replace(self._checkpoint, offsets=offsets, topic_ids=old_ids | ids)

        gone = self.watermarks.positions.keys() - {key for key in assigned if key.topic not in recreated}
        for key in gone:
            self.watermarks.drop(key)
        new = assigned - self.watermarks.positions.keys()
        if new:
            self._start_partitions(new, old_ids.keys())
        if new or gone:
            self._client.assign(self.watermarks.positions)
            self._probe_ends()
        self._checkpoint = replace(self._checkpoint, start_times={})

    def _start_partitions(self, partitions: Set[Partition], known_topics: Set[str]) -> None:
        """Start each partition at its offset in the checkpoint, or at its beginning if that offset is gone.

        The setting `kafka.start` applies only to a topic that was never looked for before. A topic or a partition that
        appears later is read whole.
        """
        firsts, ends = self._client.first_offsets(partitions), self._client.end_offsets(partitions)
        offsets, start_times = self._checkpoint.offsets, self._checkpoint.start_times
        unknown = {key for key in partitions if key.topic not in known_topics and key.topic not in start_times}
        starts = self._configured_starts(unknown - offsets.keys(), ends)
        not_before: dict[Partition, int] = {}
        for time in set(start_times.values()):
            not_before |= self._starts_at({key for key in partitions if start_times.get(key.topic) == time}, time, ends)
        deleted, passed_over = Counter[str](), Counter[str]()
        for key in partitions:
            position = offsets.get(key, starts.get(key, firsts[key]))
            if (lost := firsts[key] - position) > 0:
                log.error("Kafka deleted %s records of %s[%s] before they were read", lost, *key)
                deleted[key.topic] += lost
            elif position > ends[key]:
                log.warning("%s[%s] now ends before the stored offset; reading it from its start", *key)
            start = position if firsts[key] <= position <= ends[key] else firsts[key]
            skipped = max(not_before.get(key, start) - start, 0)
            if key in offsets:
                passed_over[key.topic] += skipped
            self.watermarks.start(key, start + skipped)
        before = self._checkpoint
        self._checkpoint = replace(
            before,
            lost=before.lost + deleted.total(),
            lost_by_topic=before.lost_by_topic + deleted,
            passed_over=before.passed_over + passed_over,
        )

    def _configured_starts(self, partitions: Set[Partition], ends: Mapping[Partition, int]) -> dict[Partition, int]:
        """Return the offsets that `kafka.start` asks for, or an empty mapping for `earliest`."""
        start = self._settings.start
        if start == "earliest":
            return {}
        if start == "latest":
            return {key: ends[key] for key in partitions}
        return self._starts_at(partitions, self._clock.now() - start, ends)

    def _starts_at(self, partitions: Set[Partition], time: int, ends: Mapping[Partition, int]) -> dict[Partition, int]:
        """Return the offset of each partition's first record at this time or later, or its end if it has none."""
        if time <= 0 or not partitions:
            return {}
        by_time = self._client.offsets_at(partitions, time // 1000)
        return {key: min(by_time.get(key, ends[key]), ends[key]) for key in partitions}

    def _probe_ends(self) -> None:
        self._probed_at = self._clock.now()
        partitions = list(self.watermarks.positions)
        ends = self._client.end_offsets(partitions) if partitions else {}
        self.watermarks.note_ends(ends, self._probed_at)

    def _advance(self, fetched: Mapping[Partition, Messages]) -> list[Records]:
        """Move the watermarks past a batch. Returns one `Records` for each topic that had messages."""
        wall, times = self._clock.now(), {}
        by_topic: dict[str, dict[int, Messages]] = {}
        for key, previous in self.watermarks.positions.items():
            messages = fetched.get(key)
            after_messages = int(messages.offsets[-1]) + 1 if messages else previous
            position = max(self._client.position(key), after_messages)
            if messages:
                by_topic.setdefault(key.topic, {})[key.partition] = messages
                record_times = messages.timestamps_ms.clip(0, wall // 1000 + 1) * 1000
                times[key] = self.watermarks.note_records(key, position, record_times, wall)
            else:
                self.watermarks.note_read(key, position)
        parts = []
        for topic, kind in self._topics.items():
            if by_partition := by_topic.get(topic):
                of_topic = (times[Partition(topic, number)] for number in by_partition)
                arrivals, read_at = map(np.concatenate, zip(*of_topic, strict=True))
                records = as_records(topic, kind, by_partition, self._registry, topic in self._keyed)
                # An arrival equal to `wall` was filled in for a record without a usable Kafka timestamp.
                newest = int(arrivals[arrivals != wall].max(initial=NO_TIME))
                parts.append(replace(records, arrivals=arrivals, read_at=read_at, newest_record_time=newest))
        return parts
