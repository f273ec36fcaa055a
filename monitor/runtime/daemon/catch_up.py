"""Reads Kafka for the models of one bookmark, until the main reader can take them over.

A catch-up goes through three stages:

1. It *waits* while the maximum number of catch-ups is running.
2. It *reads* with a reader of its own. Its models' clocks follow that reader's watermark.
3. It is *joined*, once it has come at least as far as the main reader in every partition. Its models then take the main
   reader's records from the bookmark on, so there is no gap and no overlap. When the main reader has passed the
   bookmark, the models are current.

Only the bookmark is stored. After a restart, a catch-up begins with the first stage again.
"""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from monitor.config.settings import Settings
from monitor.core.times import MIN_TIME, SECOND, iso
from monitor.ingest.kafka.connection import Polled, SourceCheckpoint, Topics
from monitor.ingest.kafka.reader import Reader
from monitor.runtime.daemon.bookmarks import Bookmark, Bookmarks, furthest, topics_of

log = logging.getLogger(__name__)

NEARLY_LIVE = 5 * SECOND
"""A topic is handed to the main reader only when it is at most this far behind, so that it holds up no other model."""


@dataclass(frozen=True)
class Progress:
    """How far a model's catch-up has come."""

    read_until: int  # the watermark, or MIN_TIME if that is not known yet
    records_left: int | None  # in the model's topics, or None if that is not known yet
    obstacle: str | None  # why nothing is being read

    def describe(self) -> str:
        if self.obstacle:
            return self.obstacle
        if self.records_left is None:
            return "It is looking up its start offsets."
        until = "" if self.read_until == MIN_TIME else f", from {iso(self.read_until // SECOND * SECOND)} on"
        return f"{self.records_left:,} records are left to read{until}."


class CatchUp:
    """The catch-up of the models that share one bookmark."""

    def __init__(self, bookmark: Bookmark, settings: Settings, bookmarks: Bookmarks) -> None:
        self.bookmark, self._bookmarks = bookmark, bookmarks
        self.topics = topics_of(settings, bookmark.models)
        self._topics_by_model = {name: topics_of(settings, [name]).keys() for name in bookmark.models}
        self.models = frozenset(bookmark.models)
        self.checkpoint = bookmark.checkpoint
        self.reader: Reader | None = None
        self.is_joined = False
        self.watermark = MIN_TIME
        self._polls: deque[Polled] = deque()
        self._partitions: Set[tuple[str, int]] | None = None  # as of the latest poll that was taken

    @property
    def progress(self) -> dict[str, Progress]:
        """The progress of each of the models, or nothing once they are joined."""
        if self.is_joined:
            return {}
        if not (reader := self.reader):
            return dict.fromkeys(
                self._topics_by_model, Progress(MIN_TIME, None, "It is waiting for other models to catch up first.")
            )
        if self._partitions is None:
            return dict.fromkeys(self._topics_by_model, Progress(MIN_TIME, None, reader.failure))
        left = Counter[str]()
        for key, end in reader.ends.items():
            left[key[0]] += max(end - self.checkpoint.offsets.get(key, end), 0)
        return {
            name: Progress(self.watermark, sum(left[topic] for topic in topics), reader.failure)
            for name, topics in self._topics_by_model.items()
        }

    def is_like(self, other: "CatchUp") -> bool:
        has_same_topics = (self.topics, self._topics_by_model) == (other.topics, other._topics_by_model)
        return self.bookmark is other.bookmark and has_same_topics

    def take(self, wall: int) -> Iterator[tuple[SourceCheckpoint, Polled]]:
        """Yields the reader's polls, each with the checkpoint before it. The caller may stop after any of them."""
        if self.reader and not self._polls:
            self._polls += self.reader.take()
        while self._polls:
            before, polled = self.checkpoint, self._polls.popleft()
            if not self.bookmark.is_new:
                after = polled.checkpoint
                remade = [name for name, old in before.topic_ids.items() if old and old != after.topic_ids[name]]
                deleted, too_old = after.lost_by_topic - before.lost_by_topic, after.passed_over - before.passed_over
                self._note_losses(deleted, too_old, remade, wall)
            self.watermark, self._partitions = max(self.watermark, polled.watermark), set(polled.partitions)
            self.bookmark.since, self.bookmark.is_new = max(self.bookmark.since, self.watermark), False
            self._move_to(polled.checkpoint)
            yield before, polled

    def has_reached(self, main: Polled | None, main_topics: Topics, wall: int) -> bool:
        """Returns whether the main reader can take the models over. `main` is its latest poll, if it has made one."""
        if self.is_joined or self._partitions is None or (main is None and main_topics):
            return False
        is_nearly_live = self.watermark >= min(wall, main.watermark if main else wall) - NEARLY_LIVE
        if self.topics.keys() - main_topics.keys() and not is_nearly_live:
            return False
        if main is None:
            return True
        own, theirs = self.checkpoint, main.checkpoint
        shared = {key for key in main.partitions if key[0] in self.topics}
        return shared == {key for key in self._partitions if key[0] in main_topics} and all(
            own.topic_ids[key[0]] == theirs.topic_ids[key[0]] and own.offsets[key] >= theirs.offsets[key]
            for key in shared
        )

    def join(self, main: SourceCheckpoint, wall: int) -> None:
        """Stops reading. `main` is the main reader's checkpoint, which has all of this catch-up's topics by now."""
        self.stop()
        own, self.is_joined = self.checkpoint, True
        # The main reader can be ahead only in a topic that has been deleted.
        deleted = Counter[str]()
        for key, offset in own.of_topics(self.topics).offsets.items():
            if key not in (self._partitions or ()) and own.topic_ids[key[0]] == main.topic_ids.get(key[0]):
                deleted[key[0]] += max(main.offsets.get(key, 0) - offset, 0)
        self._note_losses(deleted, Counter(), (), wall)
        log.info("%s has caught up from Kafka", ", ".join(self.bookmark.models))

    def follow(self, main: Polled, wall: int) -> bool:
        """Moves a joined catch-up along with the main reader. Returns whether that has passed the bookmark."""
        self._move_to(furthest(main.checkpoint, self.checkpoint.of_topics(self.topics)))
        self.bookmark.since = wall
        return all(self.checkpoint.offsets[key] == main.checkpoint.offsets[key] for key in main.partitions)

    def stop(self) -> None:
        if self.reader:
            self.reader.stop()
        self.reader = None
        self._polls.clear()

    def _move_to(self, checkpoint: SourceCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.bookmark.move_to(checkpoint)

    def _note_losses(self, deleted: Counter[str], too_old: Counter[str], remade: Sequence[str], wall: int) -> None:
        """Records some losses, which are given by topic, for each model that reads those topics."""
        self._bookmarks.lost += deleted.total()
        affected = {*+deleted, *too_old, *remade}
        for name, topics in self._topics_by_model.items():
            if own := sorted(affected & topics):
                missed = self._bookmarks.missed_by(name, wall)
                missed.deleted += sum(deleted[topic] for topic in own)
                missed.too_old += sum(too_old[topic] for topic in own)
                missed.remade += [topic for topic in own if topic in remade and topic not in missed.remade]
