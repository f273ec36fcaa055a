"""Reads Kafka on a thread of its own, ahead of the thread that processes events.

The reader keeps a few polls in a queue. After any error it opens a new `Connection` at the last queued checkpoint, and
it keeps trying for as long as it takes.
"""

import logging
import queue
import threading
from collections.abc import Callable, Set
from contextlib import closing, suppress

from monitor.config.kafka import KafkaSettings
from monitor.core.times import MAX_TIME, MINUTE, SECOND, WallClock
from monitor.ingest.kafka.client import ClientError
from monitor.ingest.kafka.connection import Connection, Polled, SourceCheckpoint, Topics, client_class
from monitor.ingest.kafka.registry import registry_for
from monitor.ingest.kafka.watermarks import MAX_AHEAD
from monitor.store.logs import Offsets

log = logging.getLogger(__name__)

MAX_QUEUED_POLLS = 2
ENOUGH_RECORDS, ENOUGH_BYTES = 10_000, 8 << 20
"""`take` adds no further poll to this much, since an HTTP request may have to wait until all of it is processed."""
RETRY_SECONDS = 1
PUBLISH_EVERY = 5 * SECOND
"""How often to set the consumer group's offsets."""
LOG_FAILURE_EVERY = MINUTE


class Reader:
    """Starts a thread that polls Kafka until `stop` is called.

    Other threads may call `take`, read the public attributes, and set `committed_offsets` and `peer_watermark`.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Topics,
        checkpoint: SourceCheckpoint,
        clock: WallClock,
        on_ready: Callable[[], None],
        only: Set[tuple[str, int]] | None = None,
        peer_watermark: int = MAX_TIME,
        keyed: Set[str] | None = None,
        publishes: bool = True,
        has_calls: bool = False,
        max_ahead: int = MAX_AHEAD,
    ) -> None:
        """Start reading at `checkpoint`. `on_ready` is called, on any thread, when there are records to take.

        `only` limits reading to a cluster worker's share of the partitions. The reader then leaves the consumer group's
        offsets to the cluster. `keyed` has the topics whose message keys some model reads, by default all.
        `has_calls` says that a message may hold many events, and makes the polls smaller.
        A partition is paused while it is more than `max_ahead` ahead of the slowest.

        With `publishes` off, as in a catch-up, the reader does not set the group's offsets.
        Raises UserError if the settings need an extra that is not installed.
        """
        client_class(settings)
        self._settings = settings
        self._topics = topics
        self._checkpoint = checkpoint
        self._clock = clock
        self._on_ready = on_ready
        self._only = only
        self._keyed = keyed
        self._has_calls = has_calls
        self._max_ahead = max_ahead
        self._publishes = publishes and only is None
        self._registry = registry_for(settings)
        self._servers = ",".join(settings.servers)
        self._polls: queue.Queue[Polled] = queue.Queue(MAX_QUEUED_POLLS)
        self._stopping = threading.Event()
        self._failure_logged_at = self._published_at = 0
        self._publish_refusal_logged = False
        self.failure: str | None = None
        """Why the latest attempt to read failed, or None if it did not."""
        self.problem: str | None = f"Connecting to Kafka at {self._servers}"
        """Why Kafka is not being read: `failure`, or that the first connection is still being made. Otherwise None."""
        self.missing: list[str] = []
        """The topics that do not exist."""
        self.lag: Offsets = {}
        """The number of unread records in each partition."""
        self.ends: Offsets = {}
        """The end offset of each partition, as far as it is known."""
        self.committed_offsets = checkpoint.offsets
        """The offsets that were last committed with the state, which the reader publishes to the consumer group."""
        self.peer_watermark = peer_watermark
        """In a cluster, the watermark of the other workers. A partition that is too far ahead of it is paused."""
        threading.Thread(target=self._run, name="kafka", daemon=True).start()

    def take(self) -> list[Polled]:
        """Return the next queued polls in order, without waiting. If it leaves some, it calls `on_ready` again."""
        polls, count, size = list[Polled](), 0, 0
        for _ in range(self._polls.qsize()):
            if count >= ENOUGH_RECORDS or size >= ENOUGH_BYTES:
                self._on_ready()
                break
            polls.append(polled := self._polls.get())
            count, size = count + sum(len(records.payloads) for records in polled.records), size + polled.size
        return polls

    def stop(self) -> None:
        """Ask the thread to stop, without waiting. The next reader fetches the records of any queued polls again."""
        self._stopping.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                with closing(self._connect()) as connection:
                    while not self._stopping.is_set():
                        self._poll(connection)
            except Exception as error:
                self._note_failure(error)
                self._stopping.wait(RETRY_SECONDS)

    def _connect(self) -> Connection:
        return Connection(
            self._settings,
            self._topics,
            self._checkpoint,
            self._clock,
            self._registry,
            self._only,
            self._keyed,
            self._has_calls,
        )

    def _poll(self, connection: Connection) -> None:
        """Poll once, and wait for room in the queue."""
        connection.watermarks.peer_watermark = self.peer_watermark
        connection.watermarks.max_ahead = self._max_ahead
        polled = connection.poll()
        if self.problem:
            log.info("Connected to Kafka at %s", self._servers)
        for topic in sorted({*connection.missing} - {*self.missing}):
            log.warning("Kafka has no topic %s; it will be read once it exists", topic)
        self.problem, self.failure, self.missing = None, None, connection.missing
        self.lag = dict(connection.watermarks.lag.items())
        self.ends = {key: polled.checkpoint.offsets[key] + lag for key, lag in self.lag.items()}
        self._failure_logged_at = 0
        while not self._stopping.is_set():
            with suppress(queue.Full):
                self._polls.put(polled, timeout=RETRY_SECONDS)
                break
        self._checkpoint = polled.checkpoint
        if polled.records:
            self._on_ready()
        if self._publishes and self._clock.now() >= self._published_at + PUBLISH_EVERY:
            self._publish_offsets(connection)

    def _publish_offsets(self, connection: Connection) -> None:
        self._published_at = self._clock.now()
        try:
            connection.publish(self.committed_offsets)
        except ClientError as error:
            if not self._publish_refusal_logged and not error.is_temporary:
                log.warning("Cannot set the offsets of the group %s, for lag tools: %s", self._settings.group, error)
                self._publish_refusal_logged = True

    def _note_failure(self, error: Exception) -> None:
        self.failure = f"Cannot read Kafka at {self._servers}: {error}."
        self.problem = self.failure
        if self._clock.now() >= self._failure_logged_at + LOG_FAILURE_EVERY and not self._stopping.is_set():
            self._failure_logged_at = self._clock.now()
            log.warning("%s (waiting for it, and trying again)", self.failure)
