"""Implements `Client` with kafka-python, the default."""

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import numpy as np
from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError, UnknownTopicOrPartitionError, for_code
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.sasl.oauth import AbstractTokenProvider
from kafka.net.selector import NetworkSelector

from monitor.config.kafka import KafkaSettings
from monitor.config.kafka_options import KAFKA_PYTHON_DEFAULTS, OWN_KAFKA_PYTHON_OPTIONS
from monitor.core.times import monotonic_us
from monitor.ingest.kafka.batches import MAX_RECORD_BATCH_BYTES, UnreadableValue, checked_batches
from monitor.ingest.kafka.client import NO_TOPIC_ID, TIMEOUT_MS, ClientError, Messages, Partition, Topic
from monitor.ingest.kafka.login import Login, login_for
from monitor.ingest.kafka.tokens import LoginError

MAX_POLL_RECORDS = 2000
"""The most records to take from the client at once.

The client itself limits a fetch by its compressed size, which says little about the memory that its records take.
"""
_CLOSED_BY_BROKER = ("socket disconnected",)
"""The arguments of the client's error when the broker closes a socket. That error has no type of its own."""
_CLOSED_BY_BROKER_HINT = (
    "A broker also hangs up when authentication fails or it expects TLS: check `kafka.options` and the login"
)
"""A hint is needed because the client drops the broker's own reason if it arrives together with the disconnect."""


def client_options(settings: KafkaSettings, client: Any) -> dict[str, Any]:
    """Return the configured options that a kafka-python client class, such as KafkaConsumer, accepts.

    Raises KafkaError if the settings have a login that gets no token. The client would only time out.
    """
    options = dict(KAFKA_PYTHON_DEFAULTS)
    if login := login_for(settings):
        provider = _TokenProvider(login)
        provider.token()
        options |= {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
        options["sasl_oauth_token_provider"] = provider
    options |= {name: value for name, value in settings.options.items() if value is not None}
    options |= OWN_KAFKA_PYTHON_OPTIONS | {"bootstrap_servers": settings.servers}
    return {name: value for name, value in options.items() if name in client.DEFAULT_CONFIG}


class _NoToken(KafkaConnectionError):  # type: ignore[misc]
    """The library connects again after this kind of error, whereas it gives up after a failed authentication."""

    def __str__(self) -> str:
        return str(self.args[0])


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, login: Login) -> None:
        self._login = login

    def token(self) -> str:
        try:
            return self._login.token().text
        except LoginError as error:
            raise _NoToken(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self._login.extensions


class KafkaPythonClient:
    def __init__(self, settings: KafkaSettings) -> None:
        self._group = settings.group
        self._login = login_for(settings)
        self._disconnect_cause = ""
        self._last_record_bytes: int | None = None
        network = partial(_network_client, self._note_disconnect)
        with self._explained(), ExitStack() as clients:
            self._admin, self._consumer = (
                clients.enter_context(client(**client_options(settings, client) | {"kafka_client": network}))
                for client in (KafkaAdminClient, KafkaConsumer)
            )
            self._clients = clients.pop_all()

    def describe(self, topics: Collection[str]) -> dict[str, Topic]:
        found = {}
        with self._explained():
            for topic in self._admin.describe_topics(list(topics)):
                name, error = topic["name"], for_code(topic["error_code"])
                if not error.errno:
                    numbers = [partition["partition_index"] for partition in topic["partitions"]]
                    found[name] = Topic(str(topic.get("topic_id") or NO_TOPIC_ID), numbers)
                elif error is not UnknownTopicOrPartitionError:
                    raise error(f"topic {name}")
        return found

    def first_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with self._explained():
            found = self._consumer.beginning_offsets(_theirs(partitions), TIMEOUT_MS)
        return {key: found[key] for key in partitions}

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with self._explained():
            found = self._consumer.end_offsets(_theirs(partitions), TIMEOUT_MS)
        return {key: found[key] for key in partitions}

    def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        with self._explained():
            found = self._consumer.offsets_for_times(dict.fromkeys(_theirs(partitions), time_ms), TIMEOUT_MS)
        return {key: found[key].offset for key in partitions if found[key]}

    def assign(self, positions: Mapping[Partition, int]) -> None:
        with self._explained():
            self._consumer.assign(_theirs(positions))
            for key, position in positions.items():
                self._consumer.seek(TopicPartition(*key), position)

    def pause(self, partitions: Set[Partition]) -> None:
        self._consumer.pause(*_theirs(partitions))
        self._consumer.resume(*self._consumer.paused() - partitions)

    def fetch(self, max_records: int, max_bytes: int, max_wait: int) -> dict[Partition, Messages]:
        by_partition: dict[TopicPartition, list[Any]] = {}
        count, deadline = 0, monotonic_us() + max_wait
        # Reaching the budget's limit discards what was fetched, so the loop stops by half of the limit.
        with self._explained(), checked_batches(max(2 * max_bytes, MAX_RECORD_BATCH_BYTES)) as budget:
            while count < max_records and budget.used < max_bytes and (wait := deadline - monotonic_us()) > 0:
                fitting = max_bytes // (self._last_record_bytes or max_bytes) + 1
                polled = self._consumer.poll(wait / 1000, min(max_records - count, MAX_POLL_RECORDS, fitting))
                for key, records in polled.items():
                    by_partition.setdefault(key, []).extend(records)
                    count += len(records)
                    self._last_record_bytes = max(records[-1].serialized_value_size, 1)
        self._disconnect_cause = ""
        return {Partition(*key): _as_messages(records) for key, records in by_partition.items()}

    def position(self, partition: Partition) -> int:
        with self._explained():
            return self._consumer.position(TopicPartition(*partition), timeout_ms=0) or 0

    def publish(self, offsets: Mapping[Partition, int]) -> None:
        theirs = {TopicPartition(*key): OffsetAndMetadata(at, "", leader_epoch=-1) for key, at in offsets.items()}
        with self._explained():
            for error in self._admin.alter_group_offsets(self._group, theirs).values():
                if error.errno:
                    raise error

    def close(self) -> None:
        self._clients.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Raise the library's errors as ClientError, with the reason why a socket last closed."""
        try:
            yield
        except KafkaError as error:
            # A broker hangs up when a token expires, and the cause is then that there is no new one.
            cause = (self._login.problem if self._login else None) or self._disconnect_cause
            text = str(error) if cause in str(error) else f"{error}. {cause}"
            raise ClientError(text.strip(". "), error.retriable) from error

    def _note_disconnect(self, error: Exception) -> None:
        """Keep the reason why a socket closed, to explain the bare timeout that the client raises afterwards."""
        if error.args == _CLOSED_BY_BROKER:
            self._disconnect_cause = f"{error}. {_CLOSED_BY_BROKER_HINT}"
        elif not isinstance(error, KafkaTimeoutError):
            self._disconnect_cause = str(error)


def _theirs(partitions: Collection[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*key) for key in partitions]


def _as_messages(records: list[Any]) -> Messages:
    offsets = np.array([record.offset for record in records], np.int64)
    timestamps = np.array([record.timestamp for record in records], np.int64)
    values = [record.value for record in records]
    size = sum(map(len, filter(None, values)))
    # Placeholders are empty, as are tombstones.
    if not all(values):
        values = [value.problem if isinstance(value, UnreadableValue) else value for value in values]
    return Messages(offsets, timestamps, values, size, records, attrgetter("key"), attrgetter("headers"))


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
