"""Gives the daemon's engine its input: the events that have come in, and the times that go with them.

A single daemon has a `DirectSource`, which reads Kafka and decodes the events itself. A cluster's evaluator has a
source that reads the shards' outputs. Both keep their read progress in the database, so that events and offsets commit
together.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from monitor.config.settings import Settings
from monitor.core.times import MAX_TIME, MIN_JUMP, MIN_TIME, MINUTE, WallClock, iso
from monitor.engine.engine import Engine
from monitor.ingest.batch import NO_TIME, Batch, Records
from monitor.ingest.decoder import Decoder, keyed_topics
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.ingest.kafka.reader import Reader
from monitor.join.delta import JoinDelta
from monitor.runtime.daemon.clock import MAX_AHEAD_OF_CLOCK, Leaps, events_agree_with, max_event_time
from monitor.store.database import Database
from monitor.store.logs import read_offsets, remove_offsets, write_offsets
from monitor.store.state import Documents, StateStore

log = logging.getLogger(__name__)

Feed = Callable[[int, int], list[Records]]
"""Events from within the process, for the demo. It returns the records that arrived between two times."""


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


class Losses(NamedTuple):
    """Input that is gone for good."""

    records: int  # how many records Kafka deleted before they were read
    remade_topics: int  # how often a topic was found deleted and created again


class Source(Protocol):
    """Where an engine's input comes from."""

    @property
    def reader(self) -> Reader | None:
        """The source's Kafka reader, if it has one."""

    @property
    def losses(self) -> Losses: ...

    def notes(self) -> Iterator[str]:
        """Yields the source's notes for the report."""

    def poll(self) -> Input:
        """Returns what has come in since the last call, without waiting."""

    def take_over_join(self) -> Iterator[Input]:
        """Keeps other processes from changing the join until the commit, and yields all that they have joined."""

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


@dataclass
class TopicHistory:
    """What is stored about the input topics besides their offsets: their ids, and what they have lost."""

    ids: dict[str, str] = field(default_factory=dict)
    lost: int = 0
    lost_at: int = MIN_TIME  # when the latest loss was noticed
    remade: dict[str, list[int]] = field(default_factory=dict)  # when each topic was found to have a new id


class CheckpointStore:
    """Keeps the checkpoint of the input topics in the database. `latest` is the one that the next commit stores."""

    def __init__(self, database: Database, store: StateStore) -> None:
        self._database = database
        self._topics = store.load("topics", TopicHistory())
        self.latest = SourceCheckpoint(read_offsets(database), self._topics.ids, self._topics.lost)

    @property
    def documents(self) -> Documents:
        return {"topics": self._topics}

    @property
    def losses(self) -> Losses:
        return Losses(self._topics.lost, sum(map(len, self._topics.remade.values())))

    def update(self, checkpoint: SourceCheckpoint, wall: int) -> bool:
        """Writes the offsets that have moved, and records new losses. Returns whether anything changed."""
        if checkpoint == self.latest:
            return False
        remove_offsets(self._database, self.latest.offsets.keys() - checkpoint.offsets.keys())
        write_offsets(self._database, dict(checkpoint.offsets.items() - self.latest.offsets.items()))
        topics = self._topics
        for name, topic_id in checkpoint.topic_ids.items():
            if topics.ids.get(name) not in (None, "", topic_id):
                topics.remade.setdefault(name, []).append(wall)
        if checkpoint.lost > topics.lost:
            topics.lost_at = wall
        topics.ids, topics.lost = checkpoint.topic_ids, checkpoint.lost
        self.latest = checkpoint
        return True

    def notes(self) -> Iterator[str]:
        """Yields a note for each loss. These notes never go away, since the totals lack those events for good."""
        if self._topics.lost:
            yield (
                f"Kafka deleted {self._topics.lost:,} records before they were read, and no metric has them. "
                f"The latest loss was found at {iso(self._topics.lost_at)}."
            )
        for name, times in self._topics.remade.items():
            yield (
                f"The topic {name} was found deleted and made again at {iso(times[-1])}. "
                "Records of the old one that had not been read are lost, and cannot be counted."
            )


class DirectSource:
    """A single daemon's `Source`: Kafka, HTTP requests and the demo's feed.

    It also protects the state from a wrong system clock, by the rules of `Leaps`, and may rewind the engine for that.
    """

    def __init__(self, context: SourceContext, feed: Feed | None = None) -> None:
        self._settings, self._engine, self._clock = context.settings, context.engine, context.clock
        self._wake, self._feed = context.wake, feed
        self._decoder = Decoder(self._settings.models)
        self._leaps = context.store.load("leaps", Leaps(self._engine.latest_clock))
        self._leaps_changed = False
        self._checkpoints = CheckpointStore(context.database, context.store)
        self._kafka_watermark = MIN_TIME
        self.reader = self._open_reader()

    @property
    def losses(self) -> Losses:
        return self._checkpoints.losses

    def notes(self) -> Iterator[str]:
        if self.reader:
            yield from (f"Kafka has no topic {topic}." for topic in self.reader.missing)
        yield from self._checkpoints.notes()
        yield from self._leaps.notes()

    def poll(self) -> Input:
        wall, checkpoint = self._read_clock(), self._checkpoints.latest
        parts = self._feed(self._engine.latest_clock, wall) if self._feed else []
        was_fed = bool(parts)
        if self.reader:
            for polled in self.reader.take():
                parts += polled.records
                checkpoint, self._kafka_watermark = polled.checkpoint, polled.watermark
        batch = self._decode(parts, wall)
        has_moved = self._checkpoints.update(checkpoint, wall)
        return self._input(batch, wall, needs_commit=was_fed or has_moved)

    def receive(self, records: Records) -> Input:
        """Returns the input for the events of one HTTP request, which arrive now."""
        wall = self._read_clock()
        batch = self._decode([replace(records, arrivals=np.full(len(records.payloads), wall))], wall)
        return self._input(batch, wall, needs_commit=True)

    def reconfigure(self, settings: Settings) -> None:
        """Takes the settings of a reload, which the engine has already. The reader goes on unless its own change."""
        before, self._settings = self._settings, settings
        self._decoder = Decoder(settings.models)
        if _of_the_reader(before) != _of_the_reader(settings):
            self.close()
            self.reader, self._kafka_watermark = self._open_reader(), MIN_TIME

    def lock_codebooks(self) -> None:
        """Does nothing: a single daemon shares its codebooks with no one."""

    def take_over_join(self) -> Iterator[Input]:
        return iter(())

    def save(self) -> Documents:
        self._leaps_changed = False
        return {**self._checkpoints.documents, "leaps": self._leaps}

    def on_commit(self) -> None:
        if self.reader:
            self.reader.committed_offsets = self._checkpoints.latest.offsets

    def close(self) -> None:
        if self.reader:
            self.reader.stop()

    def _open_reader(self) -> Reader | None:
        settings = self._settings
        if not settings.kafka:
            return None
        return Reader(
            settings.kafka,
            settings.topics,
            self._checkpoints.latest,
            self._clock,
            self._wake,
            keyed=keyed_topics(settings),
        )

    def _input(self, batch: Batch, wall: int, needs_commit: bool) -> Input:
        """Adds the times to a batch. Without Kafka there is no backlog, so the watermark is the wall clock."""
        watermark = min(self._kafka_watermark if self._settings.kafka else wall, self._leaps.paused_at)
        return Input(batch, wall, watermark, self._leaps.confirmed_until, {}, needs_commit or self._leaps_changed)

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
            if self.reader:
                # The reader's own times are ahead too.
                self.reader.stop()
                self.reader, self._kafka_watermark = self._open_reader(), MIN_TIME
        doubted_before = len(leaps.doubted)
        leaps.observe_wall(wall, silences.active)
        if len(leaps.doubted) > doubted_before:
            log.warning(next(leaps.notes()))
            self._leaps_changed = True
        return wall

    def _decode(self, parts: list[Records], wall: int) -> Batch:
        """Decodes records, and lets their timestamps confirm or disprove a leap of the clock."""
        batch = self._decode_all(parts)
        is_in_future = self._engine.latest_clock > wall + MIN_JUMP
        if is_in_future and self._may_have_leapt_over(wall) and events_agree_with(batch, wall):
            self._rewind(wall)
        self._leaps.observe_events(batch, max((records.newest_record_time for records in parts), default=NO_TIME))
        if (paused_at := self._leaps.paused_at) < MAX_TIME:
            return self._decode_all(_as_read_at(paused_at, records) for records in parts)
        return batch

    def _decode_all(self, parts: Iterable[Records]) -> Batch:
        batch, max_ts = Batch(), max_event_time(self._clock, self._engine.latest_clock)
        for records in parts:
            batch.extend(self._decoder.decode(records, max_ts))
        return batch

    def _may_have_leapt_over(self, wall: int) -> bool:
        """Returns whether the stored clock may have skipped `wall` in a leap, so that a rewind to `wall` is safe.

        If the daemon has really run through that time, the system clock is wrong now, whatever the events say.
        """
        last_prediction = max(model.aggregator.activity.last for model in self._engine.models.values())
        return last_prediction <= wall + MAX_AHEAD_OF_CLOCK or self._leaps.leapt_over(wall)

    def _rewind(self, wall: int) -> None:
        log.warning("The system clock was ahead, and has been set back. Going on from %s", iso(wall))
        self._leaps.rewind(wall)
        self._engine.rewind(wall)
        self._leaps_changed = True


def _of_the_reader(settings: Settings) -> object:
    """Returns all that a reader is opened with."""
    return settings.kafka and (settings.kafka, settings.topics, keyed_topics(settings))


def _as_read_at(instant: int, records: Records) -> Records:
    """Replaces the records' read times, so that a doubted clock does not distort the measured label delays.

    The records of an HTTP request count as read at `instant`. Kafka's records get NO_TIME, as on a backlog.
    """
    return replace(records, read_at=np.full(len(records.payloads), instant if records.read_at is None else NO_TIME))
