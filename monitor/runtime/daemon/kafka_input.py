"""Runs a single daemon's Kafka readers, and says which models are to get each record.

The *main reader* reads the topics of the current models. A model that was added, put back or given a new topic has a
`CatchUp` until the main reader can take it over. All progress is stored in the daemon's one commit.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace

import numpy as np

from monitor.config.settings import Settings
from monitor.core.arrays import Bools
from monitor.core.times import DAY, HOUR, MIN_TIME, WallClock
from monitor.engine.counts import Counts
from monitor.ingest.batch import WHOLE, Batch, Records, Share
from monitor.ingest.decoder import keyed_topics, reads_calls
from monitor.ingest.kafka.connection import Polled, SourceCheckpoint, Topics
from monitor.ingest.kafka.reader import Reader
from monitor.ingest.kafka.watermarks import MAX_AHEAD
from monitor.ingest.kserve.halves import RESPONSE_WAIT
from monitor.runtime.daemon.bookmarks import load_bookmarks, max_catch_up, topics_of
from monitor.runtime.daemon.catch_up import CatchUp, Progress
from monitor.runtime.daemon.checkpoints import CheckpointStore, Losses
from monitor.runtime.daemon.first_reads import FirstReads, are_before, topic_key
from monitor.store.database import Database
from monitor.store.state import Documents, StateStore

log = logging.getLogger(__name__)

MAX_READING = 4
"""The most catch-ups that read at once. Each has a connection, a thread and a few polls in memory."""
RECORDS_PER_STEP = 10_000
"""A step takes no further poll of a catch-up once it has this many such records. So live events keep their share."""
MIN_UNCLAIMED_KEPT = 90 * DAY
"""Unclaimed records are remembered for at least this long, since a model that is still to come may go far back."""
EXPIRE_EVERY = HOUR


@dataclass(frozen=True)
class Part:
    """Records of one source, with the share of them that is to be decoded."""

    records: Records
    share: Share = WHOLE
    topic: str | None = None  # by `topic_key`, for Kafka's records


class KafkaInput:
    """The readers and their progress. Without `kafka` in the settings, it keeps the progress and reads nothing."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        store: StateStore,
        counts: Counts,
        clock: WallClock,
        wake: Callable[[], None],
    ) -> None:
        self._settings, self._clock, self._wake = settings, clock, wake
        self._checkpoints = CheckpointStore(database, store)
        self.bookmarks = load_bookmarks(database, store, settings, self._checkpoints.latest)
        self._first_reads = FirstReads(database, store, self._checkpoints.latest, counts)
        self._main: Reader | None = None
        self._main_topics: Topics = {}
        self._latest_poll: Polled | None = None
        self._catch_ups: list[CatchUp] = []
        self._expired_at = MIN_TIME
        self.has_moved = False
        """Whether there is progress to commit."""
        self._open()

    @property
    def reader(self) -> Reader | None:
        """The reader whose status is reported: a failing reader if there is one, or else the main reader."""
        readers = [reader for reader in (self._main, *(each.reader for each in self._catch_ups)) if reader]
        return max(readers, key=lambda reader: reader.failure is not None, default=None)

    @property
    def watermark(self) -> int:
        """The main reader's watermark."""
        return self._latest_poll.watermark if self._latest_poll else MIN_TIME

    @property
    def own_watermarks(self) -> dict[str, int]:
        """The watermark of each model that the main reader does not serve."""
        return {name: each.watermark for each in self._catch_ups if not each.is_joined for name in each.models}

    @property
    def progress(self) -> dict[str, Progress]:
        """The progress of each model that is catching up."""
        return {name: progress for each in self._catch_ups for name, progress in each.progress.items()}

    @property
    def losses(self) -> Losses:
        main = self._checkpoints.losses
        return main._replace(records=main.records + self.bookmarks.lost)

    def notes(self) -> Iterator[str]:
        readers = (self._main, *(each.reader for each in self._catch_ups))
        missing = {topic for reader in readers if reader for topic in reader.missing}
        yield from (f"Kafka has no topic {topic}." for topic in sorted(missing))
        yield from self._checkpoints.notes()
        for name, progress in self.progress.items():
            yield f"{name}: is catching up from Kafka, and sends no notifications until then. {progress.describe()}"
        yield from self.bookmarks.notes(self._settings.models, self._clock.now())

    def reconfigure(self, settings: Settings) -> None:
        """Starts catch-ups for the models that have joined. A reader goes on unless what it was opened with changes."""
        before, self._settings = self._settings, settings
        old, new = (
            (each.kafka, keyed_topics(each), reads_calls(each), _max_ahead(each)) for each in (before, settings)
        )
        if old != new:
            self.close()
        self._open()

    def restart(self) -> None:
        """Starts every reader afresh, at the progress so far."""
        self.close()
        self._open()

    def close(self) -> None:
        for catch_up in self._catch_ups:
            catch_up.stop()
        self._catch_ups = []
        self._open_main({})

    def forget(self, model: str) -> None:
        """Keeps a model that has been forgotten whole from reading the events that came until now."""
        self.bookmarks.forget(model, self._checkpoints.latest, self._clock.now())
        self._open()

    def take(self, wall: int, inbox_load: Callable[[str], int]) -> list[Part]:
        """Returns all that the main reader has read, and about RECORDS_PER_STEP records of the catch-ups.

        A catch-up waits while its models have that many events in their inboxes. Full inboxes would stop all reading.
        """
        self._hand_over(wall)
        parts = self._take_catch_ups(wall, inbox_load)
        if any(each.has_reached(self._latest_poll, self._main_topics, wall) for each in self._catch_ups):
            # The main reader stands still for one step, or on a busy topic it might always be a few records ahead.
            self._wake()
            return parts
        checkpoint = self._checkpoints.latest
        for polled in self._main.take() if self._main else ():
            parts += self._main_parts(checkpoint, polled, wall)
            checkpoint, self._latest_poll = polled.checkpoint, polled
        self.has_moved |= self._checkpoints.update(checkpoint, wall)
        return parts

    def note_decoded(self, part: Part, batch: Batch) -> Counter[tuple[str, str]]:
        """Takes note of what became of a part. Returns its recounted records, as in `Batch.recounted`."""
        if part.topic is None:
            return Counter()
        self._first_reads.note_unclaimed(part.topic, batch)
        return self._first_reads.recount(part.topic, batch)

    def save(self, may_expire: bool) -> Documents:
        self.has_moved = False
        wall = self._clock.now()
        if may_expire and wall >= self._expired_at + EXPIRE_EVERY:
            keep_for = max(MIN_UNCLAIMED_KEPT, *(2 * max_catch_up(model) for model in self._settings.models.values()))
            self._first_reads.expire(wall - keep_for)
            self._expired_at = wall
        first_reads = self._first_reads.save(wall)
        return {**self._checkpoints.documents, **first_reads, "bookmarks": self.bookmarks}

    def on_commit(self) -> None:
        if self._main:
            self._main.committed_offsets = self._checkpoints.latest.offsets

    def _take_catch_ups(self, wall: int, inbox_load: Callable[[str], int]) -> list[Part]:
        """Takes polls until the step is full. The catch-up that fills it goes last in the next step."""
        parts, count = list[Part](), 0
        for number, catch_up in enumerate(self._catch_ups, 1):
            if sum(map(inbox_load, catch_up.models)) >= RECORDS_PER_STEP:
                continue
            for before, polled in catch_up.take(wall):
                self.has_moved |= polled.checkpoint != before
                parts += self._parts(before, polled, catch_up.models)
                count += sum(len(records.payloads) for records in polled.records)
                if count >= RECORDS_PER_STEP:
                    self._catch_ups = self._catch_ups[number:] + self._catch_ups[:number]
                    self._wake()
                    return parts
        return parts

    def _main_parts(self, before: SourceCheckpoint, polled: Polled, wall: int) -> list[Part]:
        """Returns a poll of the main reader. A joined catch-up's models get only the records from their bookmark on."""
        parts = list(self._parts(before, polled, frozenset(self.bookmarks.current) if self._catch_ups else None))
        for catch_up in [each for each in self._catch_ups if each.is_joined]:
            had = catch_up.checkpoint
            parts = [split for part in parts for split in _also_for(catch_up.models, part, had, polled.checkpoint)]
            if catch_up.follow(polled, wall):
                self.bookmarks.make_current(catch_up.bookmark)
                self._catch_ups, self.has_moved = [each for each in self._catch_ups if each is not catch_up], True
        return parts

    def _parts(self, before: SourceCheckpoint, polled: Polled, models: Set[str] | None) -> Iterator[Part]:
        for records, were_read in zip(polled.records, self._first_reads.note_poll(before, polled), strict=True):
            topic = topic_key(records.topic or "", polled.checkpoint)
            for is_reread, some in _split(records, were_read):
                yield Part(some, Share(models, is_reread), topic)

    def _hand_over(self, wall: int) -> None:
        """Joins the catch-ups that have reached the main reader, which then also reads their topics."""
        for catch_up in self._catch_ups:
            if not catch_up.has_reached(self._latest_poll, self._main_topics, wall):
                continue
            if new := catch_up.topics.keys() - self._main_topics.keys():
                main, own = self._checkpoints.latest, catch_up.checkpoint.of_topics(new)
                kept = main.of_topics(main.topic_ids.keys() - new)
                both = SourceCheckpoint(kept.offsets | own.offsets, kept.topic_ids | own.topic_ids, main.lost)
                self.has_moved |= self._checkpoints.update(both, wall)
                self._open_main({**self._main_topics, **catch_up.topics})
            catch_up.join(self._checkpoints.latest, wall)
            self._open_catch_ups()

    def _open(self) -> None:
        """Brings the bookmarks in line with the settings, and the readers in line with the bookmarks."""
        settings, bookmarks = self._settings, self.bookmarks
        bookmarks.configure(settings, self._checkpoints.latest, self._clock.now())
        if not settings.kafka:
            return
        running, catch_ups = list(self._catch_ups), []
        # The catch-ups that are least far behind go first, since they are soonest done.
        for bookmark in sorted(bookmarks.catching_up, key=lambda each: -each.since):
            new = CatchUp(bookmark, settings, bookmarks)
            catch_ups.append(next((each for each in running if each.is_like(new)), new))
        for ended in running:
            if ended not in catch_ups:
                ended.stop()
        self._catch_ups = catch_ups
        joined = [name for each in catch_ups if each.is_joined for name in each.models]
        if (topics := topics_of(settings, [*bookmarks.current, *joined])) != self._main_topics:
            self._open_main(topics)
        self._open_catch_ups()

    def _open_main(self, topics: Topics) -> None:
        previous, self._main_topics, self._latest_poll = self._main, topics, None
        self._main = self._open_reader(topics, self._checkpoints.latest, is_main=True) if topics else None
        if previous:
            previous.stop()

    def _open_catch_ups(self) -> None:
        waiting = [each for each in self._catch_ups if not each.reader and not each.is_joined]
        for catch_up in waiting[: MAX_READING - sum(each.reader is not None for each in self._catch_ups)]:
            log.info("%s is catching up from Kafka", ", ".join(catch_up.bookmark.models))
            catch_up.reader = self._open_reader(catch_up.topics, catch_up.checkpoint, is_main=False)

    def _open_reader(self, topics: Topics, checkpoint: SourceCheckpoint, is_main: bool) -> Reader:
        assert self._settings.kafka
        kafka, keyed = self._settings.kafka, keyed_topics(self._settings)
        calls, ahead = reads_calls(self._settings), _max_ahead(self._settings)
        return Reader(
            kafka,
            topics,
            checkpoint,
            self._clock,
            self._wake,
            keyed=keyed,
            publishes=is_main,
            has_calls=calls,
            max_ahead=ahead,
        )


def _max_ahead(settings: Settings) -> int:
    """A KServe half waits in memory while the other half's partition is behind, so such partitions are kept close."""
    return RESPONSE_WAIT if settings.reads_kserve else MAX_AHEAD


def _also_for(models: Set[str], part: Part, had: SourceCheckpoint, main: SourceCheckpoint) -> Iterable[Part]:
    """Splits a part, and adds the models to the share of the records that lie beyond what they have `had`."""
    topic = part.records.topic or ""
    offsets = had.offsets if had.topic_ids.get(topic) == main.topic_ids[topic] else {}
    wider = replace(part.share, models=(part.share.models or frozenset()) | models)
    for were_had, some in _split(part.records, are_before(part.records, offsets)):
        yield replace(part, records=some, share=part.share if were_had else wider)


def _split(records: Records, marked: Bools) -> Iterator[tuple[bool, Records]]:
    """Yields the marked records with True, and the others with False. Neither part is empty."""
    for mark in (True, False):
        if len(indexes := np.flatnonzero(marked == mark)):
            yield mark, records if len(indexes) == len(marked) else records.take(indexes)
