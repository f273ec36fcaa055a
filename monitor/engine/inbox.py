"""Keeps the events that a model has taken and not yet counted, and hands out their deltas in order of arrival.

Every batch passes through the inbox, and most leave it in the same step. A batch stays while the model waits for a
check or is lent to another thread. The next commit then stores it, together with the offsets that it came from.

An HTTP request's events are joined as they come in, since the answer gives their statuses. Other events are joined
only as they are counted, because a delta cannot be split at the checks that will fall between its events.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from monitor.checks.arrivals import RejectCounts
from monitor.core.arrays import Ints
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.engine.batches import WaitingBatch, count_events, merge_batches
from monitor.engine.schedule import BatchTimes
from monitor.join.delta import JoinDelta
from monitor.join.joiner import Joiner
from monitor.join.queues import EventQueue
from monitor.join.records import EncodedEvents
from monitor.store.database import Database
from monitor.store.inbox import add_to_inbox, read_inbox, remove_from_inbox, set_joined_until

BATCH_OVERHEAD = 25
"""In an inbox's `load`, each batch counts as this many further events."""
_NO_ARRIVALS = np.empty(0, np.int64)


class Inbox:
    """One model's waiting batches. `offer` is told of a batch before any of its deltas is handed out."""

    def __init__(
        self, model: str, database: Database, joiner: Joiner, dtype: np.dtype, offer: Callable[[EncodedEvents], None]
    ) -> None:
        self._model, self._database, self._joiner, self._offer = model, database, joiner, offer
        self._joined: deque[WaitingBatch] = deque()
        self._unopened: list[WaitingBatch] = []
        self._opened: dict[WaitingBatch, EventQueue] = {}
        self._finished: list[WaitingBatch] = []  # those that `take_finished` has not returned yet
        self._obsolete_ids: list[int] = []
        self.load = 0
        """How many events are waiting, with BATCH_OVERHEAD for each batch. It is 0 only if the inbox is empty."""
        self.watermark = MIN_TIME
        """The latest watermark of the batches that have come since the inbox was last empty."""
        for entry in read_inbox(database, model):
            self._append(batch := WaitingBatch.unpack(entry, dtype))
            if batch.deltas is not None:
                joiner.advance(batch.join_clock)  # It had gone ahead of the model's stored clock.

    def add(self, events: EncodedEvents, rejects: RejectCounts, times: BatchTimes, request: int | None) -> WaitingBatch:
        """Takes a batch, and returns it. The events of a `request`, which must have one arrival time, are joined."""
        join_clock = min(times.watermark, times.confirmed_until)
        batch = WaitingBatch(events, rejects, count_events(events), times.watermark, join_clock, request=request)
        if request is not None:
            if self._unopened or self._opened:
                batch.join_clock = MIN_TIME  # Nothing may expire before the earlier events have met it.
            self._joiner.advance(batch.join_clock)
            batch.deltas = [*EventQueue(events, self._joiner, batch.join_clock).deltas_before(MAX_TIME)]
        self._append(batch)
        return batch

    @property
    def has_events(self) -> bool:
        return any(batch.size for batch in self._batches())

    @property
    def oldest_request(self) -> int | None:
        """The number of the first request whose events are waiting."""
        return self._joined[0].request if self._joined else None

    def open(self) -> None:
        """Prepares the new batches for `arrivals` and `deltas_before`."""
        for batch in merge_batches(self._unopened):
            self._opened[batch] = EventQueue(batch.events, self._joiner, batch.join_clock)
            batch.joined_until = max(batch.joined_until, MIN_TIME + 1)
        self._unopened = []

    @property
    def arrivals(self) -> tuple[Ints, Ints]:
        """The sorted arrival times of the waiting predictions, and of the waiting outcome fields."""
        parts = [queue.arrivals for queue in self._opened.values()]
        parts += [(each.events.predictions["arrival"], each.events.outcome_fields["arrival"]) for each in self._joined]
        if len(parts) <= 1:
            return parts[0] if parts else (_NO_ARRIVALS, _NO_ARRIVALS)
        predictions, fields = (np.sort(np.concatenate(times), kind="stable") for times in zip(*parts, strict=True))
        return predictions, fields

    @property
    def first_arrival(self) -> int:
        """The earliest arrival time in the inbox, or MAX_TIME if it has no event."""
        return min((int(times[0]) for times in self.arrivals if len(times)), default=MAX_TIME)

    def deltas_before(self, end: int) -> Iterator[JoinDelta]:
        """Removes the events that arrived before `end` (exclusive), and yields what they change.

        Deltas must be counted in the order of their joining, or a correction could come before what it subtracts. So
        if anything is still to be joined before `end`, every request goes first, as it does on Kafka's backlog.
        """
        must_join = any(queue.first_arrival < end for queue in self._opened.values())
        requests = []
        while self._joined and (must_join or _last_arrival(self._joined[0]) < end):
            requests.append(self._joined.popleft())
        for batch in merge_batches(requests):
            self._offer(batch.events)
            yield from (_starting_by(delta, min(batch.watermark, end)) for delta in batch.deltas or ())
            self._finish(batch)
        for batch, queue in [*self._opened.items()]:
            if queue.first_arrival < end:
                self._offer(batch.events)
                yield from (_starting_by(delta, batch.watermark) for delta in queue.deltas_before(end))
                batch.joined_until = end
            if queue.first_arrival == MAX_TIME:
                del self._opened[batch]
                self._finish(batch)
        self.load = sum(batch.size + BATCH_OVERHEAD * max(len(batch.ids), 1) for batch in self._batches())
        if not self.load:
            self.watermark = MIN_TIME

    def take_finished(self) -> list[WaitingBatch]:
        """Returns the batches whose last event has been handed out since the previous call."""
        finished, self._finished = self._finished, []
        return finished

    def save(self) -> None:
        """Writes what has come and gone. That becomes durable with the database's commit."""
        if self._obsolete_ids:
            remove_from_inbox(self._database, self._obsolete_ids)
            self._obsolete_ids = []
        for batch in self._opened:
            if batch.ids:
                set_joined_until(self._database, batch.ids, batch.joined_until)
        for batch in self._batches():
            if not batch.ids:
                batch.ids = [add_to_inbox(self._database, self._model, batch.joined_until, *batch.pack())]

    def _append(self, batch: WaitingBatch) -> None:
        (self._unopened if batch.deltas is None else self._joined).append(batch)
        self.load += batch.size + BATCH_OVERHEAD
        self.watermark = max(self.watermark, batch.watermark)

    def _batches(self) -> Iterator[WaitingBatch]:
        yield from self._joined
        yield from self._opened
        yield from self._unopened

    def _finish(self, batch: WaitingBatch) -> None:
        self._finished.append(batch)
        self._obsolete_ids += batch.ids


def statuses_of(batch: WaitingBatch) -> Counter[str]:
    """Returns how many of a request's events got each status."""
    return sum((Counter(delta.statuses) for delta in batch.deltas or ()), Counter[str]())


def _last_arrival(batch: WaitingBatch) -> int:
    return max((delta.last_arrival for delta in batch.deltas or ()), default=MIN_TIME)


def _starting_by(delta: JoinDelta, latest: int) -> JoinDelta:
    """Keeps a delta that was read ahead from moving the model's clock beyond `latest`."""
    return delta if delta.start <= latest else replace(delta, start=latest)
