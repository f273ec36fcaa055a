"""The thread that reads Kafka ahead of the engine, and connects again for as long as it takes."""

import logging
import queue
import threading
from collections.abc import Callable, Set
from contextlib import closing, suppress

from kafka.errors import KafkaError, KafkaTimeoutError

from monitor.config.settings import KafkaSettings
from monitor.core.times import MAX_TIME, MINUTE, SECOND, now
from monitor.ingest.kafka.connection import Connection, Polled, SourceCheckpoint, Topics
from monitor.ingest.kafka.registry import Registry
from monitor.store.logs import Offsets

log = logging.getLogger(__name__)

POLLS_AHEAD = 2
RETRY_SECONDS = 1
PUBLISH_EVERY = 5 * SECOND
REMIND_EVERY = MINUTE
_HUNG_UP = ". A broker also hangs up when authentication fails or it expects TLS: check `kafka.options`"
"""The client drops the broker's reason if it comes in the same read as the end of the connection."""


class _LastComplaint(logging.Handler):
    """The client raises a bare timeout, and only logs that a password or a certificate was refused."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        for logged in record.args or ():
            if isinstance(logged, Exception) and not isinstance(logged, KafkaTimeoutError):
                self.text = str(logged) + _HUNG_UP * ("socket disconnected" in str(logged))


class Reader:
    """Other threads may read `problem`, `missing` and `lag`, and set `durable` and `elsewhere`."""

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Topics,
        bookmark: SourceCheckpoint,
        on_ready: Callable[[], None],
        only: Set[tuple[str, int]] | None = None,
        elsewhere: int = MAX_TIME,
        keyed: Set[str] | None = None,
    ) -> None:
        """With `only`, those partitions are a group's share, and the group keeps its own offsets.

        `keyed` has the topics whose message keys a model reads. By default it is all of them.
        """
        self._only = only
        self._keyed = keyed
        self._settings = settings
        self._topics = topics
        self._registry = Registry(settings.schema_registry) if settings.schema_registry else None
        self._servers = ",".join(settings.servers)
        self._bookmark = bookmark
        self._on_ready = on_ready
        self._polls: queue.Queue[Polled] = queue.Queue(POLLS_AHEAD)
        self._stopping = threading.Event()
        self._complaint = _LastComplaint(logging.WARNING)
        self._logged = self._published = 0
        self._may_publish = True
        self._connecting = f"Connecting to Kafka at {self._servers}"
        self.problem: str | None = self._connecting
        self.missing: list[str] = []
        self.lag: Offsets = {}
        self.durable = bookmark.offsets
        self.elsewhere = elsewhere
        threading.Thread(target=self._run, name="kafka", daemon=True).start()

    @property
    def failure(self) -> str | None:
        return None if self.problem is self._connecting else self.problem

    def take(self) -> list[Polled]:
        return [self._polls.get() for _ in range(self._polls.qsize())]

    def stop(self) -> None:
        """Does not wait: what was not taken is read again, from the stored offsets."""
        self._stopping.set()

    def _run(self) -> None:
        client_log = logging.getLogger("kafka")
        client_log.addHandler(self._complaint)
        while not self._stopping.is_set():
            try:
                connection = Connection(
                    self._settings, self._topics, self._bookmark, self._registry, self._only, self._keyed
                )
                with closing(connection):
                    while not self._stopping.is_set():
                        self._pass_on(connection)
            except Exception as error:
                self._report(error)
                self._stopping.wait(RETRY_SECONDS)
        client_log.removeHandler(self._complaint)

    def _pass_on(self, connection: Connection) -> None:
        connection.progress.elsewhere = self.elsewhere
        polled = connection.poll()
        if self.problem:
            log.info("Connected to Kafka at %s", self._servers)
        for topic in sorted({*connection.missing} - {*self.missing}):
            log.warning("Kafka has no topic %s; it will be read once it exists", topic)
        self.problem, self.missing, self.lag = None, connection.missing, connection.progress.lag
        self._complaint.text, self._logged = "", 0
        while not self._stopping.is_set():
            with suppress(queue.Full):
                self._polls.put(polled, timeout=RETRY_SECONDS)
                break
        self._bookmark = polled.bookmark
        if polled.records:
            self._on_ready()
        if self._only is None and now() >= self._published + PUBLISH_EVERY:
            self._publish(connection)

    def _publish(self, connection: Connection) -> None:
        self._published = now()
        try:
            connection.publish(self.durable)
        except KafkaError as error:
            if self._may_publish and not error.retriable:
                log.warning("Cannot set the offsets of the group %s, for lag tools: %s", self._settings.group, error)
                self._may_publish = False

    def _report(self, error: Exception) -> None:
        self.problem = f"Cannot read Kafka at {self._servers}: {error}. {self._complaint.text}".strip()
        if now() >= self._logged + REMIND_EVERY and not self._stopping.is_set():
            self._logged = now()
            log.warning("%s (waiting for it, and trying again)", self.problem)
