"""Keeps one model's requests and responses until the other half of their call comes, or their wait is over.

KServe logs a call as two messages, its *halves*, which come in either order. This module sees only their keys and
times. It reads no clock: `release` is told the model's. `pairing.py` finds the halves and decodes the calls.
"""

import heapq
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import msgspec
import xxhash

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME, MIN_TIME, MINUTE, SECOND
from monitor.ingest.batch import NO_TIME

RESPONSE_WAIT = MINUTE
"""A response waits this long after its arrival for its request. It then counts without features."""
REQUEST_WAIT = 10 * MINUTE
"""A request waits this long after its arrival. Its response is logged only once the model has answered."""
MAX_WAITING, MAX_WAITING_BYTES = 100_000, 64 << 20
"""The most halves that wait for one model, and the most bytes of their messages. Past either, the oldest leave."""
RELEASE_BYTES = 2 << 20
"""The responses whose wait is over are released about this many bytes at a time, since each may have many rows."""
REMEMBERED_FOR, MAX_REMEMBERED = HOUR, 200_000
"""The hash of a half that no longer waits is kept for this long. A model keeps at most this many hashes."""
MAX_REQUEST_LAG = SECOND
"""A request that is dated further than this after a response belongs to a later call under the same id."""
MAX_CANDIDATES = 64
"""A half is compared with at most this many of the latest halves that wait under its id."""


class HalfMessage(msgspec.Struct, frozen=True, gc=False):
    """A request or a response, with what the decoder needs of its record. It is stored while it waits."""

    key: int  # the hash of what both halves of a call share
    is_request: bool
    time: int  # its own timestamp, or NO_TIME
    arrival: int  # in a file, its timestamp
    body: bytes  # the packed message
    models: tuple[str, ...] = ()  # those that may take its call
    position: int = 0
    origin: str = ""
    is_history: bool = False
    is_reread: bool = False  # whether the rows that no model takes have been counted

    @property
    def identity(self) -> int:
        """A hash that only a repeat shares. A caller that uses an id again makes a new call, with other times."""
        return xxhash.xxh3_64_intdigest(struct.pack("<Q?q", self.key, self.is_request, self.time))


class Call(NamedTuple):
    """A response that is ready for the decoder."""

    response: HalfMessage
    request: HalfMessage | None
    arrival: int  # when its wait ended


class Trace(NamedTuple):
    """What is remembered of a half that has left."""

    hash: int  # its identity. A response that left alone has a second trace, under its key
    time: int
    expires: int


@dataclass
class HalfCounts:
    """What has become of a model's halves. Requests and responses count as one each, however many rows they have."""

    paired: int = 0
    lone_requests: int = 0  # those that expired
    lone_responses: int = 0  # those that were counted without features
    late_requests: int = 0  # those that came after their response was counted
    cut_short: int = 0  # the lone halves that left early, because too many were waiting
    waiting_requests: int = 0
    waiting_responses: int = 0


@dataclass
class Changes:
    """What a store must write. Halves are named by their identities."""

    added: dict[int, HalfMessage] = field(default_factory=dict)
    removed: set[int] = field(default_factory=set)
    traces: list[Trace] = field(default_factory=list)


def response_wait(model: ModelSettings) -> int:
    """Return how long a model's responses wait. An outcome that comes meanwhile must still be remembered at the end."""
    return min(RESPONSE_WAIT, (model.labels.wait + model.labels.grace) // 2)


class Halves:
    """One model's waiting halves. The arguments are what a store has kept, and `changes` is None without a store."""

    def __init__(
        self,
        counts: HalfCounts | None = None,
        waiting: Iterable[HalfMessage] = (),
        traces: Iterable[Trace] = (),
        changes: Changes | None = None,
    ) -> None:
        self.counts = counts or HalfCounts()
        self.counts.waiting_requests = self.counts.waiting_responses = 0
        self.response_wait = RESPONSE_WAIT
        self.waiting: dict[int, HalfMessage] = {}
        self.forgotten_until = MIN_TIME
        """The traces that expire at or before this time are no longer needed."""
        self.changes: Changes | None = None
        self._bytes = 0
        self._by_key: dict[tuple[int, bool], dict[int, None]] = {}
        # For requests and for responses, a heap of arrivals and identities. A half that has left may still be in it.
        self._queues: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        self._traces = OrderedDict[int, Trace]()
        for half in sorted(waiting, key=lambda half: half.arrival):
            self._hold(half)
        for trace in sorted(traces, key=lambda trace: trace.expires):
            self._remember(trace)
        self.changes = changes

    def add(self, half: HalfMessage) -> Call | Literal["waiting", "duplicate", "late"]:
        """Take a half. Return the call that it completes, or else what became of it."""
        if (identity := half.identity) in self.waiting or identity in self._traces:
            return "duplicate"
        if other := self._other_half(half):
            self._remove(other.identity)
            self._leave_trace(identity, half)
            self.counts.paired += 1
            response, request = (other, half) if half.is_request else (half, other)
            return Call(response, request, max(half.arrival, other.arrival))
        answered = self._traces.get(half.key) if half.is_request else None
        if answered and (answered.time == NO_TIME or half.time <= answered.time):
            self._leave_trace(identity, half)
            self.counts.late_requests += 1
            return "late"
        self._hold(half)
        return "waiting"

    @property
    def next_release(self) -> int:
        """When the first response's wait ends, or MAX_TIME if no response waits."""
        first = self._oldest(is_request=False)
        return first.arrival + self.response_wait if first else MAX_TIME

    def release(self, clock: int) -> list[Call]:
        """End the waits that are over at the model's `clock` (inclusive), and those that are past the limits.

        If `next_release` is then still at or before `clock`, the caller is to decode these calls and come back.
        """
        self.expire(clock)
        calls, enough = [], self._bytes - RELEASE_BYTES
        while self._bytes > enough and self.next_release <= clock and (first := self._oldest(is_request=False)):
            calls += self._leave_alone(first, clock)
        while len(self.waiting) > MAX_WAITING or self._bytes > MAX_WAITING_BYTES:
            firsts = filter(None, map(self._oldest, (True, False)))
            calls += self._leave_alone(min(firsts, key=lambda half: half.arrival), clock)
            self.counts.cut_short += 1
        return calls

    def release_now(self, clock: int, is_chosen: Callable[[HalfMessage], bool] = lambda half: True) -> list[Call]:
        """End the waits of the chosen halves, however long those have lasted."""
        chosen = [half for half in self.waiting.values() if is_chosen(half)]
        return [call for half in chosen for call in self._leave_alone(half, clock)]

    def expire(self, clock: int) -> None:
        """Drop the requests and the traces whose time is over at `clock` (inclusive). Responses stay."""
        while (first := self._oldest(is_request=True)) and first.arrival + REQUEST_WAIT <= clock:
            self._leave_alone(first, clock)
        while self._traces and next(iter(self._traces.values())).expires <= clock:
            self._drop_oldest_trace()

    def rewind(self, now: int) -> None:
        """Move the arrivals that are after `now` back to `now`, after a wrong clock."""
        for half in [half for half in self.waiting.values() if half.arrival > now]:
            self._remove(half.identity, leaves_trace=False)
            self._hold(msgspec.structs.replace(half, arrival=now))

    def clear_traces(self) -> None:
        """Let the halves that have left count again if they are sent again. The caller clears the stored traces."""
        self._traces.clear()
        self.forgotten_until = MIN_TIME
        if self.changes:
            self.changes.traces.clear()

    def _other_half(self, half: HalfMessage) -> HalfMessage | None:
        """Return the waiting half of the same call. If a caller has used its id again, the times decide.

        A response's request is the last one before it, since the earlier ones are those that got no response.
        """

        def duration(other: HalfMessage) -> int:
            if NO_TIME in (half.time, other.time):
                return 0
            return other.time - half.time if half.is_request else half.time - other.time

        latest = islice(reversed(self._by_key.get((half.key, not half.is_request), {})), MAX_CANDIDATES)
        possible = [other for other in map(self.waiting.__getitem__, latest) if duration(other) >= -MAX_REQUEST_LAG]
        return min(possible, key=lambda other: (duration(other) < 0, abs(duration(other))), default=None)

    def _leave_alone(self, half: HalfMessage, clock: int) -> list[Call]:
        self._remove(half.identity)
        if half.is_request:
            self.counts.lone_requests += 1
            return []
        self.counts.lone_responses += 1
        self._leave_trace(half.key, half)
        return [Call(half, None, max(half.arrival, min(half.arrival + self.response_wait, clock)))]

    def _oldest(self, is_request: bool) -> HalfMessage | None:
        queue = self._queues[is_request]
        while queue:
            arrival, identity = queue[0]
            if (half := self.waiting.get(identity)) and half.arrival == arrival:
                return half
            heapq.heappop(queue)
        return None

    def _hold(self, half: HalfMessage) -> None:
        identity, queue = half.identity, self._queues[half.is_request]
        if len(queue) > 2 * len(self.waiting) + 1000:
            queue[:] = sorted(entry for entry in queue if entry[1] in self.waiting)
        heapq.heappush(queue, (half.arrival, identity))
        self.waiting[identity] = half
        self._by_key.setdefault((half.key, half.is_request), {})[identity] = None
        self._count_waiting(half, 1)
        if self.changes:
            self.changes.added[identity] = half

    def _remove(self, identity: int, leaves_trace: bool = True) -> HalfMessage:
        half = self.waiting.pop(identity)
        same_key = self._by_key[half.key, half.is_request]
        del same_key[identity]
        if not same_key:
            del self._by_key[half.key, half.is_request]
        self._count_waiting(half, -1)
        if self.changes and not self.changes.added.pop(identity, None):
            self.changes.removed.add(identity)
        if leaves_trace:
            self._leave_trace(identity, half)
        return half

    def _count_waiting(self, half: HalfMessage, sign: int) -> None:
        self._bytes += sign * len(half.body)
        if half.is_request:
            self.counts.waiting_requests += sign
        else:
            self.counts.waiting_responses += sign

    def _leave_trace(self, name: int, half: HalfMessage) -> None:
        # The traces expire in the order in which they were made, so one time says which of them a store may delete.
        latest = next(reversed(self._traces.values())).expires if self._traces else self.forgotten_until
        self._remember(Trace(name, half.time, max(half.arrival + REMEMBERED_FOR, latest + 1)))

    def _remember(self, trace: Trace) -> None:
        self._traces.pop(trace.hash, None)
        self._traces[trace.hash] = trace
        if self.changes:
            self.changes.traces.append(trace)
        if len(self._traces) > MAX_REMEMBERED:
            self._drop_oldest_trace()

    def _drop_oldest_trace(self) -> None:
        self.forgotten_until = self._traces.popitem(last=False)[1].expires
