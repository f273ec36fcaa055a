"""The session of the one worker that merges the shards' digests, checks and notifies."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, cast

import msgspec
from kafka.errors import KafkaError

from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, MINUTE, iso, now
from monitor.ingest.batch import Batch, References
from monitor.ingest.kafka.connection import Connection, SourceCheckpoint
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.merged import MergedModel
from monitor.runtime.cluster.messages import ControlData, ShardOutput
from monitor.runtime.daemon.state import Feed, LoadedState
from monitor.store.cluster import read_metadata, take_digests, update_metadata
from monitor.store.database import Database

log = logging.getLogger(__name__)

READ_SAMPLES_EVERY = MINUTE


@dataclass
class Gaps:
    """In the cluster's own topic."""

    parcels: int = 0
    remade_as: list[str] = field(default_factory=list)
    found: int = MIN_TIME


class Evaluator(LoadedState):
    """It writes to the codebooks only while it has the charter's lock: when it opens, resets or maintains."""

    model_kind = MergedModel

    def __init__(self, settings: Settings, references: References, database: Database, *others: Any) -> None:
        self._terms = ClusterConfig.of(settings)
        self._revision, self._has_lock, self._followed = read_metadata(database, lock=True).revision, True, now()
        super().__init__(settings, references, database, *others)
        # A single daemon's doubts may have come with `move`. Workers compare their clocks with the database's instead.
        self._leaps.doubted.clear()
        self._gaps = self._documents.open("gaps", Gaps())
        self._find_starts()
        self.commit()

    @property
    def losses(self) -> tuple[int, int]:
        records, topics = super().losses
        return records + self._gaps.parcels, topics + len(self._gaps.remade_as)

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        yield from (f"Kafka has no topic {name}." for name in self.settings.topics if not self.topics.ids.get(name))
        gaps, topic = self._gaps, self._terms.topic
        if gaps.parcels or gaps.remade_as:
            what = "was deleted" if gaps.remade_as else f"lost {gaps.parcels:,} messages"
            yield (
                f"The cluster's topic {topic} {what} before the shards had read it all, as found at {iso(gaps.found)}. "
                "No metric has the events that were in it."
            )

    def reset_baseline(self, model: str, start: int | None, end: int | None) -> int:
        self._follow_codebooks(lock=True)
        return super().reset_baseline(model, start, end)

    def catch_up(self, feed: Feed | None = None) -> None:
        bodies, self._until = take_digests(self.database)
        self._follow_codebooks(lock=self.engine.needs_maintenance)
        if self._has_lock:
            self.engine.maintain()
        batch, bookmark, wall = Batch(), self.bookmark, now()
        for digest in (msgspec.msgpack.decode(body, type=ShardOutput) for body in bodies):
            for name, share in digest.shares.items():
                if name in self._models:
                    self._models[name].shares.append((digest.shard, share))
                else:
                    batch.skipped += sum(share.statuses.values())
            for name in digest.sampled.keys() & self._models.keys():
                self._models[name].samples.append(digest.sampled[name])
            for remarks in digest.remarks:
                batch.extend(Batch(rejects=remarks.rejects, skipped=remarks.skipped))
                bookmark = _moved(bookmark, remarks)
                self._note_gaps(remarks, wall)
        self.changed |= bool(bodies) or self._has_lock
        self._ingest(batch, wall)
        self._keep(bookmark, wall)

    def commit(self) -> None:
        if self._has_lock:
            self._revision, self._has_lock = self._revision + 1, False
            update_metadata(self.database, revision=self._revision, prepared=self._terms.fingerprint)
        super().commit()

    @property
    def _models(self) -> dict[str, MergedModel]:
        return cast(dict[str, MergedModel], self.engine.models)

    def _open_reader(self, wake: Callable[[], None]) -> None:
        """The forwarders read."""

    def _follow_codebooks(self, lock: bool = False) -> None:
        """After the digests are read, so that they have no code that it lacks."""
        revision = read_metadata(self.database, lock).revision
        if not self._has_lock and (revision != self._revision or now() >= self._followed + READ_SAMPLES_EVERY):
            for model in self._models.values():
                model.follow_codebook()
            self._revision, self._followed = revision, now()
        self._has_lock |= lock

    def _find_starts(self) -> None:
        """Where `kafka.start` puts each partition of a new topic is settled once, for all the workers."""
        if new := {name: kind for name, kind in self.settings.topics.items() if name not in self.topics.ids}:
            try:
                with closing(Connection(self._terms.kafka, new, self.bookmark, None)) as connection:
                    self._keep(connection.survey(), now())
            except KafkaError as error:
                raise UserError(f"Kafka at {','.join(self._terms.kafka.servers)} cannot be read: {error}") from None

    def _note_gaps(self, remarks: ControlData, wall: int) -> None:
        remade = [remarks.remade_as] if remarks.remade_as not in ("", *self._gaps.remade_as) else []
        if remarks.lost_parcels or remade:
            log.error("The cluster's topic %s lost events before the shards had read them", self._terms.topic)
            self._gaps.parcels += remarks.lost_parcels
            self._gaps.remade_as += remade
            self._gaps.found = wall


def _moved(bookmark: SourceCheckpoint, remarks: ControlData) -> SourceCheckpoint:
    ids = bookmark.topic_ids | {name: each for name, each in remarks.topic_ids.items() if each}
    offsets = {key: at for key, at in bookmark.offsets.items() if bookmark.topic_ids.get(key[0]) == ids.get(key[0])}
    lost = bookmark.lost + remarks.lost_records
    return replace(bookmark, offsets=offsets | dict(remarks.offsets), topic_ids=ids, lost=lost)
