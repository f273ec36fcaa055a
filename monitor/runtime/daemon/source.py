"""Gives the daemon's engine its input: the events that have come in, and the times that go with them.

A single daemon has a `DirectSource`, which reads Kafka and decodes the events itself. A cluster's evaluator has a
source that reads the shards' outputs. Both keep their read progress in the database, so that events and offsets commit
together.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from monitor.config.settings import Settings
from monitor.core.times import MAX_TIME, MIN_JUMP, MIN_TIME, MINUTE, WallClock, iso
from monitor.engine.engine import Engine
from monitor.engine.forget.request import ForgetRequest
from monitor.ingest.batch import NO_TIME, Batch, Records
from monitor.ingest.kafka.reader import Reader
from monitor.ingest.kserve.pairing import Piece
from monitor.join.delta import JoinDelta
from monitor.runtime.daemon.catch_up import Progress
from monitor.runtime.daemon.checkpoints import Losses
from monitor.runtime.daemon.clock import MAX_AHEAD_OF_CLOCK, Leaps, events_agree_with, max_event_time
from monitor.runtime.daemon.halves import DurableHalves
from monitor.runtime.daemon.kafka_input import KafkaInput, Part
from monitor.store.database import Database
from monitor.store.state import Documents, StateStore

log = logging.getLogger(__name__)

Feed = Callable[[int, int], list[Records]]
"""Events from within the process, for the demo. It returns the records that arrived between two times."""
_Pieces = list[tuple[Piece, Part | None]]
"""What is to be decoded, each with the part that its records are from. KServe's whole calls have none."""


@dataclass(frozen=True)
class Input:
    """The arguments of one `Engine.ingest`."""

    batch: Batch
    wall: int
    watermark: int
    confirmed_until: int = MAX_TIME
    deltas: Mapping[str, JoinDelta] = field(default_factory=dict)
    needs_commit: bool = False
    """Whether there is something to store, even if no check runs."""
    own_watermarks: Mapping[str, int] = field(default_factory=dict)


class Source(Protocol):
    """Where an engine's input comes from."""

    @property
    def reader(self) -> Reader | None:
        """The source's Kafka reader, if it has one."""

    @property
    def losses(self) -> Losses: ...

    @property
    def catching_up(self) -> dict[str, Progress]:
        """The progress of each model that is catching up."""

    def notes(self) -> Iterator[str]:
        """Yields the source's notes for the report."""

    def poll(self) -> Input:
        """Returns what has come in since the last call, without waiting."""

    def has_events_in_transit(self, model: str) -> bool:
        """Says whether the source may hold events of a model that it has read and that `poll` does not return yet."""

    def drain(self, request: ForgetRequest) -> Iterator[Input]:
        """Yields the events in transit that a `forget` may be about, so that it can remove them too."""

    def forget(self, request: ForgetRequest) -> None:
        """Is called when data has been removed. Of a model that is removed whole, nothing may be read again."""

    def lock_codebooks(self) -> None:
        """Makes sure that no other process changes a codebook before the next commit."""

    def save(self) -> Documents:
        """Prepares a commit, and returns the source's documents to store with it."""

    def on_commit(self) -> None:
        """Is called once everything that was polled is durable."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class SourceContext:
    """What a source is opened with."""

    settings: Settings
    engine: Engine
    database: Database
    store: StateStore  # holds the daemon's own documents
    clock: WallClock
    wake: Callable[[], None]  # asks the writer to poll


OpenSource = Callable[[SourceContext], Source]


class DirectSource:
    """A single daemon's `Source`: Kafka, HTTP requests and the demo's feed.

    It also protects the state from a wrong system clock, by the rules of `Leaps`, and may rewind the engine for that.
    """

    def __init__(self, context: SourceContext, feed: Feed | None = None) -> None:
        self._settings, self._engine, self._clock = context.settings, context.engine, context.clock
        self._feed, self._wake = feed, context.wake
        self._leaps = context.store.load("leaps", Leaps(self._engine.latest_clock))
        self._leaps_changed = False
        self._kafka = KafkaInput(
            self._settings, context.database, context.store, self._engine.counts, self._clock, context.wake
        )
        self._halves = DurableHalves(context.database, context.store)
        self._configure_decoding()

    @property
    def reader(self) -> Reader | None:
        return self._kafka.reader

    @property
    def losses(self) -> Losses:
        return self._kafka.losses

    @property
    def catching_up(self) -> dict[str, Progress]:
        return self._kafka.progress

    def notes(self) -> Iterator[str]:
        yield from self._kafka.notes()
        yield from self._leaps.notes()

    def poll(self) -> Input:
        wall = self._read_clock()
        fed = self._feed(self._engine.latest_clock, wall) if self._feed else []
        parts = [*map(Part, fed), *self._kafka.take(wall, self._inbox_load)]
        pieces, batch = self._pair(parts)
        own_watermarks = {name: min(own, self._leaps.paused_at) for name, own in self._kafka.own_watermarks.items()}
        pieces += [(piece, None) for piece in self._halves.release(self._watermark(wall), own_watermarks)]
        return self._input(pieces, batch, wall, needs_commit=bool(fed) or self._kafka.has_moved)

    def receive(self, records: Records) -> Input:
        """Returns the input for the events of one HTTP request, which arrive now.

        No wait ends here, since the answer would then give the statuses of other requests' events.
        """
        wall = self._read_clock()
        part = Part(replace(records, arrivals=np.full(len(records.payloads), wall)))
        return self._input(*self._pair([part]), wall, needs_commit=True)

    def has_events_in_transit(self, model: str) -> bool:
        return self._halves.has_waiting(model)

    def drain(self, request: ForgetRequest) -> Iterator[Input]:
        """Ends the waits of the KServe halves that a `forget` may be about, and yields their events."""
        wall = self._read_clock()
        pieces = self._halves.release_for(request, self._watermark(wall))
        yield self._input([(piece, None) for piece in pieces], Batch(), wall, needs_commit=True)

    def forget(self, request: ForgetRequest) -> None:
        self._halves.forget(request)
        if request.is_whole_model:
            self._kafka.forget(request.model)
            self._configure_decoding()

    def reconfigure(self, settings: Settings) -> None:
        """Takes the settings of a reload, which the engine has already."""
        self._settings = settings
        self._kafka.reconfigure(settings)
        self._configure_decoding()

    def lock_codebooks(self) -> None:
        """Does nothing: a single daemon shares its codebooks with no one."""

    def save(self) -> Documents:
        self._leaps_changed = False
        return {**self._kafka.save(may_expire=not self._leaps.doubted), **self._halves.save(), "leaps": self._leaps}

    def on_commit(self) -> None:
        self._kafka.on_commit()

    def close(self) -> None:
        self._kafka.close()

    def _configure_decoding(self) -> None:
        self._halves.configure(self._settings.models, self._kafka.bookmarks.removed_beside)
        self._engine.show_halves(self._halves.counts)

    def _pair(self, parts: list[Part]) -> tuple[_Pieces, Batch]:
        """Returns what is to be decoded, and a batch with the statuses of the KServe halves that give no events."""
        pairing, pieces, batch = self._halves.pairing, _Pieces(), Batch()
        for part in parts:
            rest, halves = pairing.split(part.records, part.share)
            pieces += [(piece, part) for piece in rest]
            if halves:
                paired = pairing.pair(halves, part.share)
                pieces += [(piece, None) for piece in pairing.pieces(paired.calls)]
                batch.recounted += self._kafka.note_decoded(part, paired.batch)
                batch.extend(paired.batch)
        return pieces, batch

    def _input(self, pieces: _Pieces, paired: Batch, wall: int, needs_commit: bool) -> Input:
        """Decodes records, and adds the times."""
        batch = Batch()
        batch.extend(paired)
        for (_, part), decoded in zip(pieces, self._decode([piece for piece, _ in pieces], wall), strict=True):
            if part:
                batch.recounted += self._kafka.note_decoded(part, decoded)
            batch.extend(decoded)
        watermark, own_watermarks = self._watermark(wall), self._own_watermarks(batch)
        if held_back := self._halves.held_back(watermark, own_watermarks):
            own_watermarks |= held_back
            self._wake()
        self._engine.show_halves(self._halves.counts)
        needs_commit |= self._leaps_changed or self._halves.has_changes
        return Input(batch, wall, watermark, self._leaps.confirmed_until, {}, needs_commit, own_watermarks)

    def _watermark(self, wall: int) -> int:
        """Without Kafka there is no backlog, so the watermark is the wall clock."""
        return min(self._kafka.watermark if self._settings.kafka else wall, self._leaps.paused_at)

    def _inbox_load(self, model: str) -> int:
        inbox = self._engine.models[model].inbox
        return inbox.load if inbox else 0

    def _own_watermarks(self, batch: Batch) -> dict[str, int]:
        """Returns the watermarks of the models that are catching up.

        The clock of a new model starts with its first event. The time before it, which a shared topic may reach far
        into, is no silence of that model.
        """
        with_events, watermarks = {name for name, _ in batch.events}, {}
        for name, watermark in self._kafka.own_watermarks.items():
            has_begun = name in with_events or self._engine.models[name].clock.last_event != MIN_TIME
            watermarks[name] = min(watermark, self._leaps.paused_at) if has_begun else MIN_TIME
        return watermarks

    def _read_clock(self) -> int:
        """Returns the wall clock. Records a new leap, and rewinds the engine if a leap has been disproved."""
        leaps, silences, clock = self._leaps, self._engine.silences, self._clock
        if clock.offset < 0 and leaps.disproved_by(clock.now() + clock.offset):
            clock.follow_system()
        wall = clock.now()
        if disproved := leaps.disproved_by(wall):
            # Silences that ended only because of the leap come back.
            ended = [silence for silence in disproved[0].silences if silence not in silences.active]
            silences.active += [silence for silence in ended if wall < silence.ends <= leaps.last_seen + MINUTE]
            self._rewind(wall)
            self._kafka.restart()  # The readers' own times are ahead too.
        doubted_before = len(leaps.doubted)
        leaps.observe_wall(wall, silences.active)
        if len(leaps.doubted) > doubted_before:
            log.warning(next(leaps.notes()))
            self._leaps_changed = True
        return wall

    def _decode(self, parts: list[Piece], wall: int) -> list[Batch]:
        """Decodes each part, and lets the events' timestamps confirm or disprove a leap of the clock."""
        batches, whole = self._decode_all(parts), Batch()
        whole.events = [events for batch in batches for events in batch.events]
        is_in_future = self._engine.latest_clock > wall + MIN_JUMP
        if is_in_future and self._may_have_leapt_over(wall) and events_agree_with(whole, wall):
            self._rewind(wall)
        self._leaps.observe_events(whole, max((part.records.newest_record_time for part in parts), default=NO_TIME))
        if (paused_at := self._leaps.paused_at) < MAX_TIME:
            return self._decode_all([part._replace(records=_as_read_at(paused_at, part.records)) for part in parts])
        return batches

    def _decode_all(self, parts: list[Piece]) -> list[Batch]:
        max_ts = max_event_time(self._clock, self._engine.latest_clock)
        return [part.decode(max_ts) for part in parts]

    def _may_have_leapt_over(self, wall: int) -> bool:
        """Returns whether the stored clock may have skipped `wall` in a leap, so that a rewind to `wall` is safe.

        If the daemon has really run through that time, the system clock is wrong now, whatever the events say.
        """
        last_prediction = max(model.aggregator.activity.last for model in self._engine.models.values())
        return last_prediction <= wall + MAX_AHEAD_OF_CLOCK or self._leaps.leapt_over(wall)

    def _rewind(self, wall: int) -> None:
        log.warning("The system clock was ahead, and has been set back. Continuing from %s", iso(wall))
        self._leaps.rewind(wall)
        self._engine.rewind(wall)
        self._halves.rewind(wall)
        self._leaps_changed = True


def _as_read_at(instant: int, records: Records) -> Records:
    """Replaces the records' read times, so that a doubted clock does not distort the measured label delays.

    The records of an HTTP request count as read at `instant`. Kafka's records get NO_TIME, as on a backlog.
    """
    return replace(records, read_at=np.full(len(records.payloads), instant if records.read_at is None else NO_TIME))
