"""Everything that is loaded from the database, and dropped again if a commit fails or the settings change."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from time import perf_counter

import msgspec
import numpy as np

from monitor.alerting.alertmanager import Mirror
from monitor.alerting.receivers.grafana import GRAFANA, Chronicle
from monitor.checks.disk import DiskWatch
from monitor.checks.isolation import CheckIsolation
from monitor.config.settings import Settings
from monitor.core.times import HOUR, MAX_TIME, MIN_JUMP, MIN_TIME, MINUTE, WALL, iso, now
from monitor.engine.engine import Counts, Engine
from monitor.engine.pipeline import ModelPipeline, StepResult
from monitor.ingest.batch import NO_TIME, Batch, Records, References, Reject
from monitor.ingest.decoder import Decoder, keyed_topics
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.ingest.kafka.reader import Reader
from monitor.runtime.daemon.clock import Leaps, agrees_with
from monitor.runtime.daemon.commits import Commits
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.receivers import Receivers
from monitor.runtime.daemon.topics import Topics
from monitor.store.database import Database
from monitor.store.logs import add_to_outbox, read_offsets, remove_offsets, write_offsets
from monitor.store.state import StateStore

log = logging.getLogger(__name__)

MAX_AHEAD_OF_CLOCK = HOUR
LOG_REJECTS_EVERY = MINUTE
COMMIT_AT_LEAST_EVERY = 10 * MINUTE

Feed = Callable[[int, int], list[Records]]
"""A source within the process. It gives the records that arrived between two times."""
Post = Callable[[Records], tuple[Counts, list[Reject]]]
"""Takes the events of one request, and says what became of them."""


def latest_ts(stored: int = MIN_TIME) -> int:
    """Of an event that is accepted. Where the clocks disagree any may be right, and a rejected one is gone for good."""
    return max(now() + max(WALL.offset, 0), stored) + MAX_AHEAD_OF_CLOCK


def _as_read_at(instant: int, records: Records) -> Records:
    """While the clock is in doubt, a label's age must not run to it. Kafka's records then count as a backlog."""
    return replace(records, read_at=np.full(len(records.payloads), instant if records.read_at is None else NO_TIME))


class LoadedState:
    """For the writing thread alone. Raises UserError if the stored state cannot be continued under these settings."""

    model_kind = ModelPipeline

    def __init__(
        self,
        settings: Settings,
        references: References,
        database: Database,
        health: Health,
        disk: DiskWatch,
        wake: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.references = references
        self.database = database
        self._health = health
        self._disk = disk
        guards = {
            name: replace(health.guards.get(name) or CheckIsolation(name), failing={}) for name in settings.models
        }
        receivers = settings.receivers
        self._alertmanagers = {name: each.labels for name, each in receivers.items() if each.kind == "alertmanager"}
        others = {name: each.labels for name, each in receivers.items() if name not in self._alertmanagers}
        self._documents = StateStore(database)
        self._receivers = self._documents.open("receivers", Receivers())
        self._receivers.configure([*receivers, GRAFANA] if settings.grafana else receivers, others, database)
        self.engine = Engine(
            settings.models, database, self._receivers.routes, references, settings.experiments, guards, self.model_kind
        )
        health.guards = guards
        self._decoder = Decoder(settings.models)
        self._leaps = self._documents.open("leaps", Leaps(self.clock))
        self._commits = self._documents.open("commits", Commits())
        if database.is_local:
            self._commits.compare_with_file(database.folder)
        self.topics = self._documents.open("topics", Topics())
        self.mirror = self._documents.open("alertmanagers", Mirror())
        self._chronicle = self._documents.open("annotations", Chronicle()) if settings.grafana else None
        self.bookmark = SourceCheckpoint(read_offsets(database), self.topics.ids, self.topics.lost)
        self._until = MIN_TIME
        self._rejects_logged = MIN_TIME
        self.changed = False
        self._wake = wake
        self.reader = self._open_reader(wake)

    def close(self) -> None:
        if self.reader:
            self.reader.stop()
        self.database.rollback()

    @property
    def clock(self) -> int:
        """The latest of the models'."""
        return max(model.clock.time for model in self.engine.models.values())

    @property
    def losses(self) -> tuple[int, int]:
        """Records that Kafka deleted unread, and topics that were made anew."""
        return self.topics.lost, self.topics.times_remade

    def notes(self) -> Iterator[str]:
        yield from (f"Kafka has no topic {topic}." for topic in (self.reader.missing if self.reader else ()))
        yield from self.topics.notes()
        yield from self._commits.notes()
        yield from self._leaps.notes()

    def reset_baseline(self, model: str, start: int | None, end: int | None) -> int:
        ended = self.engine.reset_baseline(model, start, end)
        self.changed = True
        return ended

    def post(self, records: Records) -> tuple[Counts, list[Reject]]:
        wall = self._read_clock()
        batch = self._decode([replace(records, arrivals=np.full(len(records.payloads), wall))], wall)
        self.changed = True
        return Counts().add(self._ingest(batch, wall).statuses, batch.rejects), batch.rejects

    def catch_up(self, feed: Feed | None = None) -> None:
        """Takes what Kafka or the feed has brought, and moves the clocks on."""
        bookmark, wall = self.bookmark, self._read_clock()
        parts = feed(self.clock, wall) if feed else []
        self.changed |= bool(parts)
        for polled in self.reader.take() if self.reader else ():
            parts += polled.records
            bookmark, self._until = polled.bookmark, polled.until
        self._ingest(self._decode(parts, wall), wall)
        self._keep(bookmark, wall)

    def _read_clock(self) -> int:
        """Returns the wall clock, after rewinding the models if it has been set back from a leap."""
        leaps, silences = self._leaps, self.engine.silences
        if WALL.offset < 0 and leaps.disproved_by(now() + WALL.offset):
            WALL.follow()
        wall = now()
        if disproved := leaps.disproved_by(wall):
            ended = [each for each in disproved[0].silences if each not in silences.active]
            silences.active += [each for each in ended if wall < each.ends <= leaps.last_seen + MINUTE]
            self._rewind(wall)
            if self.reader:
                # The reader's own times are ahead too.
                self.reader.stop()
                self.reader, self._until = self._open_reader(self._wake), MIN_TIME
        doubted = len(leaps.doubted)
        leaps.note_wall(wall, silences.active)
        if len(leaps.doubted) > doubted:
            log.warning(next(leaps.notes()))
            self.changed = True
        # The stored time must be recent, or the next start would look like a leap.
        self.changed |= wall - self._commits.time > COMMIT_AT_LEAST_EVERY
        return wall

    def _may_have_leapt_over(self, wall: int) -> bool:
        """If the state has lived through this time, it is the system clock that is wrong, whatever events say."""
        latest = max(model.traffic.last for model in self.engine.models.values())
        return latest <= wall + MAX_AHEAD_OF_CLOCK or self._leaps.leapt_over(wall)

    def _rewind(self, wall: int) -> None:
        log.warning("The system clock was ahead, and has been set back. Going on from %s", iso(wall))
        self._leaps.rewind(wall)
        self.engine.rewind(wall)
        self.changed = True

    def _decode(self, parts: list[Records], wall: int) -> Batch:
        def decoded(parts: Iterable[Records]) -> Batch:
            batch, latest = Batch(), latest_ts(self.clock)
            for records in parts:
                batch.extend(self._decoder.decode(records, latest))
            return batch

        batch = decoded(parts)
        if self.clock > wall + MIN_JUMP and self._may_have_leapt_over(wall) and agrees_with(batch, wall):
            self._rewind(wall)
        self._leaps.note_events(batch, max((records.newest_stamp for records in parts), default=NO_TIME))
        if (paused_at := self._leaps.paused_at) < MAX_TIME:
            return decoded(_as_read_at(paused_at, records) for records in parts)
        return batch

    def _keep(self, bookmark: SourceCheckpoint, wall: int) -> None:
        if bookmark != self.bookmark:
            remove_offsets(self.database, self.bookmark.offsets.keys() - bookmark.offsets.keys())
            write_offsets(self.database, dict(bookmark.offsets.items() - self.bookmark.offsets.items()))
            self.topics.follow(bookmark, wall)
            self.bookmark, self.changed = bookmark, True

    def commit(self) -> None:
        """Events, offsets, alerts and the outbox become durable together."""
        began = perf_counter()
        self._commits.count(now())
        self._documents.save()
        self.engine.commit()
        if self.database.is_local:
            self._commits.write_file(self.database.folder)
        self._health.commits.observe(perf_counter() - began)
        self.changed = False
        if self.reader:
            self.reader.durable = self.bookmark.offsets

    def _open_reader(self, wake: Callable[[], None]) -> Reader | None:
        kafka = self.settings.kafka
        keyed = keyed_topics(self.settings)
        return Reader(kafka, self.settings.topics, self.bookmark, wake, keyed=keyed) if kafka else None

    def _ingest(self, batch: Batch, wall: int) -> StepResult:
        lifted = self.engine.silences.lifted
        until, confirmed = self._until if self.settings.kafka else wall, self._leaps.confirmed_until
        effects = self.engine.ingest(batch, min(until, self._leaps.paused_at), wall, confirmed=confirmed)
        self.changed |= self._receivers.expire(wall, confirmed, self.database)
        self.changed |= self.engine.silences.lifted != lifted
        room = self.database.room()
        self._health.disk_free = room.free
        findings = [*self._disk.check(room, wall, self.engine.own_alerts.firing)]
        self.changed |= self.engine.record_own(findings, wall, effects)
        for seconds in effects.check_seconds:
            self._health.checks.observe(seconds)
            self._health.last_check, self.changed = wall, True
        for notice in (*effects.notices, *self.mirror.notices(self.engine, self._alertmanagers, wall)):
            add_to_outbox(self.database, notice.receiver, msgspec.json.encode(notice))
            self.changed = True
        for annotation in self._chronicle.news(self.engine, effects.ended, wall) if self._chronicle else ():
            add_to_outbox(self.database, GRAFANA, msgspec.json.encode(annotation))
            self.changed = True
        if batch.rejects and wall >= self._rejects_logged + LOG_REJECTS_EVERY:
            self._rejects_logged, first = wall, batch.rejects[0]
            log.warning("Rejected an event (%s): %s. /v1/rejects lists the latest", first.origin, first.detail)
        return effects
