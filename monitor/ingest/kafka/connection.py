"""One connection to Kafka, reading every partition of the configured topics from offsets that the caller keeps."""

import logging
from collections.abc import Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import InconsistentTopicIdError, UnknownTopicOrPartitionError, for_code

from monitor.config.settings import OWN_KAFKA_OPTIONS, KafkaSettings
from monitor.core.times import SECOND, now
from monitor.ingest.batch import NO_TIME, Kind, Records
from monitor.ingest.kafka.messages import as_records, checked_batches
from monitor.ingest.kafka.registry import Registry
from monitor.ingest.kafka.watermarks import WatermarkTracker
from monitor.store.logs import Offsets

log = logging.getLogger(__name__)

RECORD_BATCH_SIZE = 20_000
MAX_BATCH_BYTES = 32 << 20
RECORDS_IN_A_POLL = 2000
"""The client bounds a fetch by its compressed size, which says little of what its records take."""
GATHER_FOR = SECOND // 5
PROBE_EVERY = SECOND
DISCOVER_EVERY = 5 * SECOND
TIMEOUT_MS = 10_000
_DEFAULTS = {
    "client_id": "model-monitor",
    "isolation_level": "read_committed",
    "bootstrap_timeout_ms": 5000,
    "request_timeout_ms": 15_000,
    "reconnect_backoff_max_ms": 1000,
    "max_partition_fetch_bytes": 4 << 20,
    "metrics_enabled": False,
}

Topics = Mapping[str, Kind | None]


@dataclass(frozen=True)
class SourceCheckpoint:
    """Where reading stands."""

    offsets: Offsets = field(default_factory=dict)
    topic_ids: dict[str, str] = field(default_factory=dict)  # empty for a topic that was found missing
    lost: int = 0  # records that Kafka deleted before they were read


@dataclass(frozen=True)
class Polled:
    records: list[Records]
    bookmark: SourceCheckpoint  # just after those records
    until: int
    partitions: list[tuple[str, int]]  # all that the topics have, read here or not


def client_options(settings: KafkaSettings, client: Any) -> dict[str, Any]:
    """Those that this kind of client takes."""
    options = _DEFAULTS | settings.options | OWN_KAFKA_OPTIONS | {"bootstrap_servers": settings.servers}
    return {name: value for name, value in options.items() if name in client.DEFAULT_CONFIG}


class Connection:
    """Joins no group, so it asks nothing of how producers key their messages. After any error, make a new one."""

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Topics,
        bookmark: SourceCheckpoint,
        registry: Registry | None,
        only: Set[tuple[str, int]] | None = None,
        keyed: Set[str] | None = None,
    ) -> None:
        """`keyed` has the topics whose message keys a model reads. By default it is all of them."""
        self._keyed = topics.keys() if keyed is None else keyed
        self._only = only
        self._partitions: list[tuple[str, int]] = []
        self._settings = settings
        self._bookmark = bookmark
        self._kinds = dict(topics)
        self._registry = registry
        self._discovered = self._probed = 0
        self._record_size = MAX_BATCH_BYTES  # of the latest
        self.progress: WatermarkTracker[TopicPartition] = WatermarkTracker()
        self.missing: list[str] = []
        with ExitStack() as opened:
            self._admin = opened.enter_context(KafkaAdminClient(**client_options(settings, KafkaAdminClient)))
            self._consumer = opened.enter_context(KafkaConsumer(**client_options(settings, KafkaConsumer)))
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def poll(self) -> Polled:
        if now() >= self._discovered + DISCOVER_EVERY:
            self._discover()
        if now() >= self._probed + PROBE_EVERY:
            self._probe()
        ahead = self.progress.ahead
        self._consumer.pause(*ahead)
        self._consumer.resume(*self._consumer.paused() - ahead)
        records = self._fetch()
        if records:
            self._confirm([part.topic for part in records])
        self._bookmark = replace(self._bookmark, offsets=self._bookmark.offsets | self.progress.positions)
        return Polled(records, self._bookmark, self.progress.until, self._partitions)

    def survey(self) -> SourceCheckpoint:
        """Where reading would begin."""
        self._discover()
        return replace(self._bookmark, offsets=self._bookmark.offsets | self.progress.positions)

    def publish(self, offsets: Offsets) -> None:
        """Sets the group's offsets, which only lag tools read."""
        mine = {key: OffsetAndMetadata(offsets[key], "", -1) for key in self.progress.positions if key in offsets}
        for error in self._admin.alter_group_offsets(self._settings.group, mine).values() if mine else ():
            if error.errno:
                raise error

    def _confirm(self, names: list[str | None]) -> None:
        """The client fetches by name, so these records may be from the middle of a topic that was made anew."""
        for topic in self._admin.describe_topics(names):
            if not topic["error_code"] and str(topic.get("topic_id")) != self._bookmark.topic_ids[topic["name"]]:
                raise InconsistentTopicIdError(f"topic {topic['name']} was made again")

    def _discover(self) -> None:
        """Follows topics that appear, grow, go, or are made anew."""
        self._discovered = now()
        known, ids, partitions = self._bookmark.topic_ids, {}, set()
        for topic in self._admin.describe_topics(list(self._kinds)):
            name, error = topic["name"], for_code(topic["error_code"])
            if error.errno and error is not UnknownTopicOrPartitionError:
                raise error(f"topic {name}")
            ids[name] = known.get(name, "") if error.errno else str(topic.get("topic_id"))
            partitions |= {TopicPartition(name, partition["partition_index"]) for partition in topic["partitions"]}
        self.missing = sorted(self._kinds.keys() - {partition.topic for partition in partitions})
        self._partitions, partitions = sorted(partitions), partitions if self._only is None else partitions & self._only
        remade = {name for name in ids if known.get(name) not in (None, "", ids[name])}
        for name in remade:
            log.warning("The topic %s was deleted and made again; reading it from its start", name)
        offsets = {key: offset for key, offset in self._bookmark.offsets.items() if key[0] not in remade}
        self._bookmark = replace(self._bookmark, offsets=offsets, topic_ids=known | ids)

        for gone in self.progress.positions.keys() - {key for key in partitions if key.topic not in remade}:
            self.progress.drop(gone)
        if partitions != self.progress.positions.keys() or partitions != self._consumer.assignment():
            self._consumer.assign(list(partitions))
            self._begin(list(partitions - self.progress.positions.keys()), known)
            for key, position in self.progress.positions.items():
                self._consumer.seek(key, position)
            self._probe()

    def _begin(self, partitions: list[TopicPartition], known: Mapping[str, str]) -> None:
        """`start` applies to a topic never looked for before. What appears later is read whole."""
        if not partitions:
            return
        firsts = self._consumer.beginning_offsets(partitions, TIMEOUT_MS)
        ends = self._consumer.end_offsets(partitions, TIMEOUT_MS)
        starts = firsts | self._starts([key for key in partitions if key.topic not in known], ends)
        for key in partitions:
            position = self._bookmark.offsets.get(key, starts[key])
            if position < firsts[key]:
                log.error("Kafka deleted %s records of %s[%s] before they were read", firsts[key] - position, *key)
                self._bookmark = replace(self._bookmark, lost=self._bookmark.lost + firsts[key] - position)
            elif position > ends[key]:
                log.warning("%s[%s] now ends before the stored offset; reading it from its start", *key)
            self.progress.start(key, position if firsts[key] <= position <= ends[key] else firsts[key])

    def _starts(self, partitions: list[TopicPartition], ends: Offsets) -> Offsets:
        start = self._settings.start
        if start == "earliest" or not partitions:
            return {}
        if start == "latest":
            return {key: ends[key] for key in partitions}
        found = self._consumer.offsets_for_times(dict.fromkeys(partitions, max(now() - start, 0) // 1000), TIMEOUT_MS)
        return {key: min(found[key].offset, ends[key]) if found[key] else ends[key] for key in partitions}

    def _probe(self) -> None:
        self._probed = now()
        partitions = list(self.progress.positions)
        self.progress.note_ends(self._consumer.end_offsets(partitions, TIMEOUT_MS) if partitions else {}, self._probed)

    def _gather(self) -> dict[TopicPartition, list[Any]]:
        found: dict[TopicPartition, list[Any]] = {}
        count, deadline = 0, now() + GATHER_FOR
        # Reaching the budget's limit discards what was fetched, so the loop aims at half of it.
        with checked_batches(2 * MAX_BATCH_BYTES) as budget:
            while count < RECORD_BATCH_SIZE and budget.used < MAX_BATCH_BYTES and (left := deadline - now()) > 0:
                most = min(RECORD_BATCH_SIZE - count, RECORDS_IN_A_POLL, MAX_BATCH_BYTES // self._record_size + 1)
                for key, records in self._consumer.poll(left / 1000, most).items():
                    found.setdefault(key, []).extend(records)
                    count += len(records)
                    self._record_size = max(records[-1].serialized_value_size, 1)
        return found

    def _fetch(self) -> list[Records]:
        found = self._gather()
        wall, times = now(), {}
        # A position also moves past transaction markers and aborted records, which no poll returns.
        for key, before in self.progress.positions.items():
            messages = found.get(key, [])
            position = max(self._consumer.position(key, 0) or 0, messages[-1].offset + 1 if messages else before)
            if messages:
                stamps = np.array([message.timestamp for message in messages], np.int64).clip(0, wall // 1000 + 1)
                times[key] = self.progress.note_records(key, position, stamps * 1000, wall)
            else:
                self.progress.note_read(key, position)
        parts = []
        for topic, kind in self._kinds.items():
            if keys := [key for key in times if key.topic == topic]:
                messages = [message for key in keys for message in found[key]]
                arrivals, read_at = map(np.concatenate, zip(*(times[key] for key in keys), strict=True))
                records = as_records(topic, kind, messages, self._registry, topic in self._keyed)
                newest = int(arrivals[arrivals != wall].max(initial=NO_TIME))
                parts.append(replace(records, arrivals=arrivals, read_at=read_at, newest_stamp=newest))
        return parts
