"""Implements `Client` with confluent-kafka, whose librdkafka fetches and parses records in threads of its own.

The client keeps each partition's position itself, from the records and the end-of-partition events that it has taken.
librdkafka's own position may be past a damaged batch, and stays behind records that compaction has removed.
"""

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any
from uuid import UUID

import numpy as np
from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from monitor.config.kafka import KafkaSettings
from monitor.config.kafka_options import CONFLUENT_DEFAULTS, OWN_CONFLUENT_OPTIONS
from monitor.core.times import SECOND, monotonic_us, now
from monitor.ingest.batch import Unreadable
from monitor.ingest.kafka.client import NO_TOPIC_ID, TIMEOUT_MS, ClientError, Headers, Messages, Partition, Topic
from monitor.ingest.kafka.login import Login, login_for

TIMEOUT_SECONDS = TIMEOUT_MS / 1000
MAX_CONSUME_RECORDS = 5000
"""The most records to take from librdkafka at once, before their bytes are counted."""
_PROBE_OPTIONS = {"fetch.wait.max.ms": 10, "fetch.error.backoff.ms": 10, "queued.min.messages": 1}
_DAMAGE = {
    KafkaError._BAD_MSG: "its Kafka batch is damaged",
    KafkaError._BAD_COMPRESSION: "its Kafka batch cannot be decompressed",
}
"""The errors at which librdkafka fetches the same batch for ever. The underscore marks the client's own error codes."""
_REFUSALS = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_MEMBER_ID)
_BAD_HEADERS = [("", b"\xff unreadable")]
_call_headers = methodcaller("headers")
"""For a name that is not UTF-8, `Message.headers` sets an error but still returns a list, whose use crashes the
process. Python's optimised call of a method does not notice that error, and this call does."""

# librdkafka logs every attempt to connect, by default to standard error. The reader logs each problem once.
_library_log = logging.Logger("librdkafka")
_library_log.addHandler(logging.NullHandler())


class ConfluentClient:
    def __init__(self, settings: KafkaSettings) -> None:
        self._group = settings.group
        # The callback holds only this list, so that dropping the client frees the library's threads at once.
        self._causes = causes = list[str]()

        def note_error(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                causes[:] = [error.str()]

        own: dict[str, Any] = {
            "bootstrap.servers": ",".join(settings.servers),
            "logger": _library_log,
            "error_cb": note_error,
        }
        self._login = login_for(settings)
        defaults = CONFLUENT_DEFAULTS | (_login_options(self._login) if self._login else {})
        self._options: dict[str, Any] = {**defaults, **settings.options, **OWN_CONFLUENT_OPTIONS, **own}
        self._isolation = IsolationLevel[str(self._options["isolation.level"]).strip().upper()]
        self._consumer: Consumer | None = None
        self._positions: dict[Partition, int] = {}
        self._paused: Set[Partition] = set()
        self._record_bytes = 0  # the mean size of the latest records, or 0 if it is not known
        try:
            self._admin = AdminClient(self._options)
        except KafkaException as error:
            raise ClientError(error.args[0].str(), is_temporary=False) from error

    def describe(self, topics: Collection[str]) -> dict[str, Topic]:
        found = {}
        with self._explained():
            answers = self._admin.describe_topics(TopicCollection(list(topics)), request_timeout=TIMEOUT_SECONDS)
            for name, answer in answers.items():
                try:
                    topic = answer.result()
                except KafkaException as error:
                    if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                        continue
                    raise self._explain(error.args[0], f"topic {name}: ") from error
                found[name] = Topic(_topic_id(topic.topic_id), [partition.id for partition in topic.partitions])
        self._causes.clear()
        return found

    def first_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._list_offsets(partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._list_offsets(partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        found = self._list_offsets(partitions, OffsetSpec.for_timestamp(time_ms))
        return {key: offset for key, offset in found.items() if offset >= 0}

    def assign(self, positions: Mapping[Partition, int]) -> None:
        """Start a new consumer, which remembers nothing of a topic that has been recreated since."""
        self._close_consumer()
        self._positions, self._paused = dict(positions), set(positions)

    def pause(self, partitions: Set[Partition]) -> None:
        """Unassign the paused partitions, so that each resumes at exactly the position that is kept here."""
        stopped, started = partitions - self._paused, self._paused - partitions
        with self._explained():
            if stopped:
                self._open_consumer().incremental_unassign([TopicPartition(*key) for key in stopped])
            if started:
                self._open_consumer().incremental_assign([TopicPartition(*at, self._positions[at]) for at in started])
        self._paused = set(partitions)

    def fetch(self, max_records: int, max_bytes: int, max_wait: int) -> dict[Partition, Messages]:
        with self._explained():
            by_partition: dict[Partition, list[Message]] = {}
            for topic, of_topic in groupby(self._consume(max_records, max_bytes, max_wait), Message.topic):
                for number, run in groupby(of_topic, Message.partition):
                    by_partition.setdefault(Partition(topic, number), []).extend(run)  # type: ignore[arg-type]
            taken = {key: self._take(key, messages) for key, messages in by_partition.items()}
        return {key: messages for key, messages in taken.items() if messages}

    def position(self, partition: Partition) -> int:
        return self._positions[partition]

    def publish(self, offsets: Mapping[Partition, int]) -> None:
        request = ConsumerGroupTopicPartitions(self._group, [TopicPartition(*key, at) for key, at in offsets.items()])
        with self._explained():
            answers = self._admin.alter_consumer_group_offsets([request], request_timeout=TIMEOUT_SECONDS)
            for partition in answers[self._group].result().topic_partitions:
                if partition.error:
                    raise KafkaException(partition.error)

    def close(self) -> None:
        with self._admin:
            self._close_consumer()

    def _new_consumer(self, options: Mapping[str, Any]) -> Consumer:
        """The library demands a group's name. The consumer never joins that group, or reads its offsets."""
        return Consumer({**self._options, **options, "group.id": self._group})

    def _open_consumer(self) -> Consumer:
        if self._consumer is None:
            self._consumer = self._new_consumer({})
        return self._consumer

    def _close_consumer(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()

    def _list_offsets(self, partitions: Collection[Partition], which: OffsetSpec) -> dict[Partition, int]:
        request = {TopicPartition(*key): which for key in partitions}
        with self._explained():
            answers = self._admin.list_offsets(
                request, isolation_level=self._isolation, request_timeout=TIMEOUT_SECONDS
            )
            return {Partition(key.topic, key.partition): answer.result().offset for key, answer in answers.items()}

    def _consume(self, max_records: int, max_bytes: int, max_wait: int) -> list[Message]:
        """Take records and events from librdkafka's queue until a batch is full or its time is up."""
        consumer, messages, size, deadline = self._open_consumer(), list[Message](), 0, monotonic_us() + max_wait
        while len(messages) < max_records and size < max_bytes and (wait := deadline - monotonic_us()) > 0:
            fitting = (max_bytes - size) // (self._record_bytes or max_bytes) + 1
            limit = min(max_records - len(messages), MAX_CONSUME_RECORDS, fitting)
            # A call that waited for many records would go on taking them, however large they are.
            if some := consumer.consume(limit, 0) or consumer.consume(1, wait / SECOND):
                # Keys and headers are seldom large, so the last record's stand for all.
                added = sum(map(len, some)) + len(some) * _envelope_size(some[-1])
                size, self._record_bytes = size + added, added // len(some)
                messages += some
        return messages

    def _take(self, key: Partition, messages: list[Message]) -> Messages | None:
        """Move a partition's position past its records and events, and return the records, if there are any."""
        records, end, damaged = messages, 0, None
        if any(map(Message.error, messages)):
            records, end, damaged = self._without_events(messages)
        values: list[Any] = [*map(Message.value, records)]
        size = sum(map(len, records))
        if records or end:
            self._positions[key] = max(self._positions[key], _offset(records[-1]) + 1 if records else 0, end)
        if damaged is not None:
            offsets, problem = self._skip_batch(key, damaged)
            # A damaged header's timestamp could be anything, so it is replaced by 1 ms, too early to move any clock.
            records += [Message(offset=offset, timestamp=(1, 1)) for offset in offsets]
            values += [problem] * len(offsets)
        if not records:
            return None
        return Messages(
            np.fromiter(map(Message.offset, records), np.int64, len(records)),
            np.array([timestamp for _, timestamp in map(Message.timestamp, records)], np.int64),
            values,
            size,
            records,
            Message.key,
            _headers,
        )

    def _without_events(self, messages: list[Message]) -> tuple[list[Message], int, Message | None]:
        """Return one partition's records, the latest end that it reached, and the error at a damaged batch, if any.

        Whatever follows a damaged batch is dropped, to be fetched again.
        """
        records, end = list[Message](), 0
        for message in messages:
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                end = _offset(message)
            elif error.code() in _DAMAGE and message.topic():
                return records, end, message
            elif error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:  # reading needs no right to the group
                raise KafkaException(error)
        return records, end, None

    def _skip_batch(self, key: Partition, damaged: Message) -> tuple[range, Unreadable]:
        """Move the position past a damaged batch, and return the offsets that were passed and what is wrong.

        The error says where the batch starts, but not where it ends. So a second consumer searches for the first
        offset that does not give the same error. A batch that was damaged only in transit is not skipped.
        """
        first, error = max(self._positions[key], _offset(damaged)), damaged.error()
        assert error is not None
        self.pause({*self._paused, key})
        with closing(self._new_consumer(_PROBE_OPTIONS)) as probe:

            def is_past(offset: int) -> bool:
                probe.assign([TopicPartition(*key, offset)])
                while (answer := probe.poll(TIMEOUT_SECONDS)) is not None:
                    records, end, again = self._without_events([answer])
                    if records or end or again is not None:
                        return again is None or again.offset() != damaged.offset()
                raise ClientError(f"{key.topic}[{key.partition}] gave nothing after a damaged batch at offset {first}")

            count = 0 if is_past(first) else bisect_left(range(first, self.end_offsets([key])[key]), True, key=is_past)
        self._positions[key] = first + count
        return range(first, first + count), Unreadable("bad_batch", _DAMAGE[error.code()], "")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Raise the library's errors as ClientError. Also serve the callbacks, which would otherwise pile up."""
        try:
            yield
        except KafkaException as error:
            raise self._explain(error.args[0]) from error
        self._admin.poll(0)

    def _explain(self, error: KafkaError, subject: str = "") -> ClientError:
        """Add why a connection last failed. librdkafka retries a refused login, and then gives a bare timeout."""
        self._admin.poll(0)
        # The library drops the text of an error that its callback for tokens raises.
        causes = [*self._causes, self._login.problem if self._login else None]
        return ClientError(subject + ". ".join([error.str(), *filter(None, causes)]), error.code() not in _REFUSALS)


def _login_options(login: Login) -> dict[str, Any]:
    """Return the options that log in with tokens. Raises LoginError without one, where the library times out."""
    login.token()
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": partial(_give_token, login)}


def _give_token(login: Login, _config: str | None) -> tuple[str, float, str, dict[str, str]]:
    """Return a token, its expiry in seconds since the epoch, a principal that no broker sees, and the extensions."""
    token = login.token()
    return token.text, (now() + token.remaining) / SECOND, "model-monitor", login.extensions


def _offset(message: Message) -> int:
    return message.offset() or 0


def _topic_id(uuid: Any) -> str:
    """Spell an id as kafka-python does. This library writes it in Base64, and gives its halves as signed numbers."""
    high, low = uuid.get_most_significant_bits() % 2**64, uuid.get_least_significant_bits() % 2**64
    return str(UUID(int=high << 64 | low)) if high or low else NO_TOPIC_ID


def _headers(message: Message) -> Headers:
    """Return a record's headers. Raises ValueError if the name of one is not UTF-8."""
    try:
        headers: Any = _call_headers(message) or ()
    except (UnicodeDecodeError, SystemError):
        # The library keeps the list that it has half built, and must not hand that out at the next call.
        message.set_headers(headers := _BAD_HEADERS)  # type: ignore[arg-type]
    if headers is _BAD_HEADERS:
        raise ValueError("the name of a Kafka header is not UTF-8")
    return headers  # type: ignore[no-any-return]


def _envelope_size(message: Message) -> int:
    """Return the bytes of a record's key and headers."""
    try:
        return len(message.key() or b"") + sum(len(name) + len(value or b"") for name, value in _headers(message))
    except ValueError:
        return 0
