"""Delivers a client's events in the background, over HTTP or to Kafka.

`Sender` holds a bounded queue of encoded events. Its thread passes them in batches to a `Transport`, and retries with a
growing backoff. An event's `kind` is "predictions" or "outcomes".
"""

import json
import logging
import re
import threading
import urllib.request
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, Protocol
from urllib.error import HTTPError

log = logging.getLogger("monitor.client")

MAX_BATCH_BYTES = 1 << 20
BYTES_PER_EVENT = 100
"""The memory that Python needs to hold one queued event, besides its text."""
MAX_BACKOFF_SECONDS = 5
WARN_EVERY_SECONDS = 60
TIMEOUT_SECONDS = 30
_PERMANENT_STATUSES = (400, 413, 415)
"""The daemon would give these answers to the same request again, so the batch is dropped."""


class Refused(Exception):
    """Sending these events again would not help."""


class Transport(Protocol):
    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        """Sends events, and returns a cause for each event that was rejected.

        After any error except `Refused`, the same events may be sent again.
        """

    def close(self) -> None: ...


class HttpTransport:
    """Posts JSON lines to the daemon."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._headers = {"Content-Type": "application/x-ndjson"}
        # urllib cannot send a URL with a password, or a token with control characters. Its errors would quote the
        # secret, and they are logged.
        if "@" in self._url:
            raise ValueError("url should have no user or password; give the daemon's token as token")
        if token := (token or "").strip():
            if re.search(r"[\x00-\x1f\ud800-\udfff]", token):
                raise ValueError("token should be one line of text")
            # The daemon compares UTF-8, and urllib writes a header as Latin-1.
            self._headers["Authorization"] = f"Bearer {token}".encode().decode("latin-1")

    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        request = urllib.request.Request(f"{self._url}/v1/{kind}", b"\n".join(lines), self._headers)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
                answer = json.load(reply)
        except HTTPError as error:
            error.close()
            if error.code in _PERMANENT_STATUSES:
                raise Refused(error) from None
            raise
        # The reply may list only some of the rejects, so the first one's cause is repeated for all of them.
        return [reject["detail"] for reject in answer["rejects"][:1]] * int(answer["rejected"])

    def close(self) -> None:
        """Does nothing, since no connection is kept."""


class KafkaTransport:
    """Produces to Kafka. It connects at the first send, so a broker that is down never blocks the serving process."""

    def __init__(self, servers: str, topics: Mapping[str, str], options: Mapping[str, Any]) -> None:
        self._options = {"bootstrap_servers": servers.split(","), "acks": "all", "linger_ms": 20, **options}
        self._topics = topics
        self._producer: Any = None

    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        from kafka import KafkaProducer
        from kafka.errors import MessageSizeTooLargeError

        self._producer = self._producer or KafkaProducer(**self._options)
        futures, too_large = [], []
        for line in lines:
            try:
                futures.append(self._producer.send(self._topics[kind], line))
            except MessageSizeTooLargeError as error:
                too_large.append(str(error))
        self._producer.flush(TIMEOUT_SECONDS)
        for future in futures:
            try:
                future.get(TIMEOUT_SECONDS)
            except MessageSizeTooLargeError as error:
                too_large.append(str(error))
        return too_large

    def close(self) -> None:
        if self._producer:
            self._producer.close(timeout=0)


class Sender:
    """A queue of at most `max_bytes`, and a thread that empties it every `send_every` seconds.

    The thread starts with the first event. It sends early once the queue holds a full batch or is half full.
    """

    def __init__(self, transport: Transport, max_bytes: int, send_every: float) -> None:
        self._transport, self._max_bytes, self._send_every = transport, max_bytes, send_every
        self._send_early_at = min(MAX_BATCH_BYTES, max_bytes // 2)
        self._queue: deque[tuple[str, bytes]] = deque()
        self._bytes = self._flushing = 0
        self._counts: Counter[str] = Counter()
        self._warned: dict[str, float] = {}
        self._closed = False
        # The lock is never held during network calls. It is re-entrant, since a signal handler may log too.
        self._changed = threading.Condition(threading.RLock())
        self._thread: threading.Thread | None = None

    @property
    def counts(self) -> dict[str, int]:
        with self._changed:
            return {"queued": len(self._queue), **{key: self._counts[key] for key in ("sent", "rejected", "dropped")}}

    def put(self, kind: str, line: bytes) -> None:
        with self._changed:
            if not (cause := self._drop_cause(line)):
                if not self._thread:
                    self._thread = threading.Thread(target=self._run, name="model-monitor", daemon=True)
                    self._thread.start()
                self._queue.append((kind, line))
                self._bytes += len(line) + BYTES_PER_EVENT
                if self._bytes >= self._send_early_at:
                    self._changed.notify_all()
        if cause:
            self.count_lost("dropped", 1, cause)

    def count_lost(self, status: str, count: int, cause: str) -> None:
        """Counts events that never reached the queue or left it unsent, and logs the cause."""
        with self._changed:
            self._counts[status] += count
        self._warn(status, f"Events were {status}: {cause}")

    def flush(self, timeout: float) -> bool:
        with self._changed:
            self._flushing += 1
            self._changed.notify_all()
            try:
                return self._changed.wait_for(lambda: not self._queue, timeout)
            finally:
                self._flushing -= 1

    def close(self, timeout: float) -> None:
        self.flush(timeout)
        with self._changed:
            self._closed, left = True, len(self._queue)
            self._queue.clear()
            self._changed.notify_all()
        if left:
            self._warned.clear()
            self.count_lost("dropped", left, f"{left:,} could not be sent before the client closed")

    def _drop_cause(self, line: bytes) -> str | None:
        if self._closed:
            return "the client is closed"
        if len(line) > MAX_BATCH_BYTES:
            return f"an event is larger than {MAX_BATCH_BYTES >> 20} MiB"
        return "the queue is full" if self._bytes + len(line) + BYTES_PER_EVENT > self._max_bytes else None

    def _run(self) -> None:
        backoff = 0.0
        while not self._closed:
            with self._changed:
                if backoff:
                    self._changed.wait_for(lambda: self._closed, backoff)
                else:
                    self._changed.wait_for(self._is_urgent, self._send_every)
                batch = self._peek_batch()
            try:
                self._send(batch)
                backoff = 0
            except Exception as error:
                backoff = min(2 * backoff or 0.1, MAX_BACKOFF_SECONDS)  # 0.1 s, 0.2 s, 0.4 s, ...
                self._warn("failed", f"Cannot send events, and will try again: {error!r}")
        self._transport.close()

    def _is_urgent(self) -> bool:
        large = self._bytes >= self._send_early_at
        return self._closed or (bool(self._queue) and (large or self._flushing > 0))

    def _peek_batch(self) -> list[tuple[str, bytes]]:
        """Returns the oldest events. They stay in the queue until they are sent."""
        batch, size = [], 0
        for event in self._queue:
            batch.append(event)
            if (size := size + len(event[1])) >= MAX_BATCH_BYTES:
                break
        return batch

    def _send(self, batch: list[tuple[str, bytes]]) -> None:
        """Sends a batch, and removes it from the queue.

        After a failure the whole batch is sent again. Each event has its id and time, so the daemon recognises a
        repeat.
        """
        problems: list[tuple[str, int, str]] = []
        for kind in ("predictions", "outcomes"):
            lines = [line for event_kind, line in batch if event_kind == kind]
            try:
                if lines and (causes := self._transport.send(kind, lines)):
                    problems.append(("rejected", len(causes), causes[0]))
            except Refused as cause:
                problems.append(("dropped", len(lines), f"the daemon refused them ({cause})"))
        with self._changed:
            if self._closed:
                return
            for _ in batch:
                self._bytes -= len(self._queue.popleft()[1]) + BYTES_PER_EVENT
            self._counts["sent"] += len(batch) - sum(count for _, count, _ in problems)
            for status, count, _ in problems:
                self._counts[status] += count
            self._changed.notify_all()
        for status, _, text in problems:
            self._warn(status, f"Events were {status}: {text}")

    def _warn(self, warning_kind: str, text: str) -> None:
        """Logs each kind of warning at most once a minute."""
        if warning_kind not in self._warned or monotonic() >= self._warned[warning_kind] + WARN_EVERY_SECONDS:
            self._warned[warning_kind] = monotonic()
            log.warning("%s", text)
