"""A bounded queue of events, and the thread that empties it."""

import logging
import threading
from collections import Counter, deque
from time import monotonic

from monitor.client.transports import Refused, Transport

log = logging.getLogger("monitor.client")

MAX_BATCH_BYTES = 1 << 20
BYTES_PER_EVENT = 100
"""What Python needs to hold one, besides its text."""
LONGEST_PAUSE_SECONDS = 5
WARN_EVERY_SECONDS = 60


class Sender:
    def __init__(self, transport: Transport, max_bytes: int, every: float) -> None:
        self._transport, self._max_bytes, self._every = transport, max_bytes, every
        self._queue: deque[tuple[str, bytes]] = deque()
        self._bytes = self._flushing = 0
        self._counts: Counter[str] = Counter()
        self._warned: dict[str, float] = {}
        self._closed = False
        # Never held while the network is used. Re-entrant, since a signal handler may log too.
        self._changed = threading.Condition(threading.RLock())
        self._thread: threading.Thread | None = None

    @property
    def counts(self) -> dict[str, int]:
        with self._changed:
            return {"queued": len(self._queue), **{key: self._counts[key] for key in ("sent", "rejected", "dropped")}}

    def put(self, kind: str, line: bytes) -> None:
        with self._changed:
            if not (cause := self._why_not(line)):
                if not self._thread:
                    self._thread = threading.Thread(target=self._run, name="model-monitor", daemon=True)
                    self._thread.start()
                self._queue.append((kind, line))
                self._bytes += len(line) + BYTES_PER_EVENT
                if self._bytes >= min(MAX_BATCH_BYTES, self._max_bytes // 2):
                    self._changed.notify_all()
        if cause:
            self.note("dropped", 1, cause)

    def note(self, status: str, count: int, cause: str) -> None:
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
            self.note("dropped", left, f"{left:,} could not be sent before the client closed")

    def _why_not(self, line: bytes) -> str | None:
        if self._closed:
            return "the client is closed"
        if len(line) > MAX_BATCH_BYTES:
            return f"one is larger than {MAX_BATCH_BYTES >> 20} MiB"
        return "the queue is full" if self._bytes + len(line) + BYTES_PER_EVENT > self._max_bytes else None

    def _run(self) -> None:
        pause = 0.0
        while not self._closed:
            with self._changed:
                if pause:
                    self._changed.wait_for(lambda: self._closed, pause)
                else:
                    self._changed.wait_for(self._is_urgent, self._every)
                batch = self._batch()
            try:
                self._send(batch)
                pause = 0
            except Exception as error:
                pause = min(2 * pause or 0.1, LONGEST_PAUSE_SECONDS)
                self._warn("failed", f"Cannot send events, and will try again: {error!r}")
        self._transport.close()

    def _is_urgent(self) -> bool:
        large = self._bytes >= min(MAX_BATCH_BYTES, self._max_bytes // 2)
        return self._closed or (bool(self._queue) and (large or self._flushing > 0))

    def _batch(self) -> list[tuple[str, bytes]]:
        """It stays in the queue until it is sent."""
        batch, size = [], 0
        for event in self._queue:
            batch.append(event)
            if (size := size + len(event[1])) >= MAX_BATCH_BYTES:
                break
        return batch

    def _send(self, batch: list[tuple[str, bytes]]) -> None:
        """After a failure all of it is sent again. Each event has its id and time, so the daemon knows a repeat."""
        problems: list[tuple[str, int, str]] = []
        for kind in ("predictions", "outcomes"):
            lines = [line for its, line in batch if its == kind]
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
            self._counts.update(
                {status: sum(n for its, n, _ in problems if its == status) for status, _, _ in problems}
            )
            self._changed.notify_all()
        for status, _, text in problems:
            self._warn(status, f"Events were {status}: {text}")

    def _warn(self, about: str, text: str) -> None:
        if about not in self._warned or monotonic() >= self._warned[about] + WARN_EVERY_SECONDS:
            self._warned[about] = monotonic()
            log.warning("%s", text)
