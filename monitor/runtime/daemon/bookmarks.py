"""Records each model's position in Kafka, and decides where a model starts that is added or put back.

Most models are *current*: they have had every record before the main reader's checkpoint. Any other model has a
*bookmark*, a checkpoint of its own. That is a model which has left the configuration, or one which is catching up. The
bookmarks are stored in the same commit as the offsets and the models, whether a change came by a reload or a restart.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass, field, replace

from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.core.times import MIN_TIME, iso
from monitor.engine.schedule import load_clock
from monitor.ingest.batch import text_hash
from monitor.ingest.kafka.connection import SourceCheckpoint, Topics
from monitor.store.database import Database
from monitor.store.state import StateStore, stored_models


def max_catch_up(model: ModelSettings) -> int:
    """Returns how far back a catch-up reads at most. That is enough for a baseline whose outcomes have all come."""
    return model.labels.wait + model.labels.grace + model.timing.baseline


def topics_of(settings: Settings, models: Collection[str]) -> Topics:
    """Returns the topics that some of the configured models read."""
    own = settings.model_copy(update={"models": {name: settings.models[name] for name in models}}).topics
    return {topic: kind for topic, kind in settings.topics.items() if topic in own}


@dataclass
class Bookmark:
    """The Kafka position of some models. They have had every record before these offsets."""

    models: list[str]
    since: int
    """The time from which the models lack events, or MIN_TIME if Kafka has never been read for them."""
    offsets: dict[str, dict[int, int]] = field(default_factory=dict)
    topic_ids: dict[str, str] = field(default_factory=dict)
    start_times: dict[str, int] = field(default_factory=dict)
    is_new: bool = False
    """Whether the models have yet to find their start. Records before that start are no loss to them."""
    beside: list[str] = field(default_factory=list)
    """For removed models, the models that were configured with them. None of those may take their events."""

    @property
    def checkpoint(self) -> SourceCheckpoint:
        offsets = {(topic, number): at for topic, each in self.offsets.items() for number, at in each.items()}
        return SourceCheckpoint(offsets, self.topic_ids, start_times=self.start_times)

    def move_to(self, checkpoint: SourceCheckpoint) -> "Bookmark":
        self.offsets, self.topic_ids, self.start_times = {}, checkpoint.topic_ids, checkpoint.start_times
        for (topic, number), offset in checkpoint.offsets.items():
            self.offsets.setdefault(topic, {})[number] = offset
        return self


@dataclass
class Missed:
    """The events that one model missed while it was not configured, and can no longer read."""

    noticed: int = MIN_TIME  # when the latest of these was found
    deleted: int = 0  # records that Kafka had deleted
    too_old: int = 0  # records from before `max_catch_up`
    remade: list[str] = field(default_factory=list)  # topics that had been deleted and recreated
    in_cluster: int = 0  # records that a cluster had read while the model was away
    added_to_cluster: tuple[int, int] = (MIN_TIME, MIN_TIME)  # when, and until when that is worth a note

    def describe(self, wall: int) -> Iterator[str]:
        when = f"(noticed at {iso(self.noticed)})"
        if self.deleted:
            yield (
                f"Kafka deleted {self.deleted:,} records of its topics before it had caught up {when}. The model's "
                "metrics lack the events in those records."
            )
        if self.too_old:
            yield (
                f"the catch-up skipped {self.too_old:,} old records of its topics {when}, since it goes back at "
                "most `labels.wait` + `labels.grace` + `baseline`. The model's metrics lack the events in those "
                "records."
            )
        for topic in self.remade:
            yield (
                f"the topic {topic} was deleted and created again before it had caught up {when}. The model's "
                "metrics lack the events that were still unread in the old topic."
            )
        if self.in_cluster:
            yield (
                f"the cluster read about {self.in_cluster:,} records of its topics before {iso(self.noticed)}, "
                "while the model was not configured. A cluster does not catch up, so the model's metrics lack the "
                "events in those records. Send those events again."
            )
        elif wall < self.added_to_cluster[1]:
            yield (
                f"joined the cluster at {iso(self.added_to_cluster[0])}. A cluster does not catch up, so its metrics "
                "lack the events from before then in the topics that other models have read."
            )


@dataclass
class Bookmarks:
    """The Kafka position of every model. This is a stored document."""

    current: list[str] = field(default_factory=list)
    catching_up: list[Bookmark] = field(default_factory=list)
    removed: list[Bookmark] = field(default_factory=list)
    forgotten: dict[int, Bookmark] = field(default_factory=dict)
    """Where each model that was forgotten whole may start at the earliest, by the hash of its name."""
    missed: dict[str, Missed] = field(default_factory=dict)
    lost: int = 0
    """How many records the catch-ups found deleted."""

    @property
    def removed_beside(self) -> dict[str, Set[str]]:
        """The removed models, each with the models that ran beside it."""
        return {name: frozenset(each.beside) for each in self.removed for name in each.models}

    def configure(self, settings: Settings, main: SourceCheckpoint, wall: int) -> None:
        """Gives a bookmark to each model that has left, joined or got a new topic. `main` is the main reader's."""
        configured, running = settings.models, [*self.current, *_models_of(self.catching_up)]
        main_topics = topics_of(settings, [name for name in self.current if name in configured])
        # 1. A model that has left keeps its place.
        current = Bookmark(self.current, wall if main.topic_ids else MIN_TIME).move_to(main)
        for bookmark in (current, *self.catching_up):
            if left := [name for name in bookmark.models if name not in configured]:
                gone_before = _models_of([each for each in self.removed if set(left) & set(each.beside)])
                beside = [*dict.fromkeys([*running, *gone_before])]
                self.removed.append(replace(bookmark, models=left, beside=beside))
                self._withdraw(left, keep=self.removed[-1])
        # 2. A model that names a topic for the first time reads it apart. The topic's backlog, or a refusal to read it,
        # then holds up no other model.
        unread = settings.topics.keys() - main.topic_ids.keys() if settings.kafka and main.topic_ids else set()
        if unread and (edited := [name for name in self.current if unread & topics_of(settings, [name]).keys()]):
            self._withdraw(edited)
            self.catching_up.append(Bookmark(edited, wall).move_to(main))
        # 3. Models that start at the same place share a bookmark, and so a reader.
        starts: list[Bookmark] = []
        for name in configured:
            if name in running:
                continue
            former = next((each for each in self.removed if name in each.models), None)
            self._withdraw([name])
            if not main.topic_ids:
                self.current.append(name)
            elif former and former.since != MIN_TIME:
                starts.append(_resumed(name, former, settings, wall))
            else:
                starts.append(self._new(name, settings, main, main_topics, wall))
        self.catching_up += _merged(starts)

    def forget(self, name: str, main: SourceCheckpoint, wall: int) -> None:
        """Makes sure that a model whose data is gone never reads its past again. Call `configure` afterwards."""
        self.missed.pop(name, None)
        if name in self.current:
            return
        own = next((each.checkpoint for each in (*self.catching_up, *self.removed) if name in each.models), main)
        self._withdraw([name])
        for bookmark in self.removed:
            bookmark.beside = [other for other in bookmark.beside if other != name]
        self.forgotten[text_hash(name)] = Bookmark([], wall).move_to(furthest(main, own))

    def give_up(self, settings: Settings, main: SourceCheckpoint, wall: int) -> None:
        """Makes every model current without reading anything, as a cluster must, and records what each one misses."""
        for bookmark in list(self.catching_up):
            own = bookmark.checkpoint
            for name in bookmark.models:
                read, missed = main.of_topics(topics_of(settings, [name])), self.missed_by(name, wall)
                known = {topic for topic, topic_id in read.topic_ids.items() if own.topic_ids.get(topic) == topic_id}
                if read.topic_ids.keys() - known or (bookmark.is_new and known):
                    missed.added_to_cluster = wall, wall + max_catch_up(settings.models[name])
                if not bookmark.is_new:
                    gaps = (at - own.offsets.get(key, 0) for key, at in read.of_topics(known).offsets.items())
                    missed.in_cluster += sum(max(gap, 0) for gap in gaps)
            self.make_current(bookmark)

    def make_current(self, bookmark: Bookmark) -> None:
        self.catching_up.remove(bookmark)
        self.current += bookmark.models

    def missed_by(self, model: str, wall: int) -> Missed:
        """Returns a model's record of losses, for the caller to add to."""
        missed = self.missed.setdefault(model, Missed())
        missed.noticed = wall
        return missed

    def notes(self, models: Collection[str], wall: int) -> Iterator[str]:
        """Yields a note for each loss of these models. The notes stay, since the totals lack those events for good."""
        for name, missed in self.missed.items():
            if name in models:
                yield from (f"{name}: {note}" for note in missed.describe(wall))

    def _withdraw(self, names: Collection[str], keep: Bookmark | None = None) -> None:
        """Takes models out of `current`, and out of every bookmark but `keep`."""
        self.current = [name for name in self.current if name not in names]
        for bookmarks in (self.catching_up, self.removed):
            for bookmark in bookmarks:
                if bookmark is not keep:
                    bookmark.models = [name for name in bookmark.models if name not in names]
            bookmarks[:] = [bookmark for bookmark in bookmarks if bookmark.models]

    def _new(self, name: str, settings: Settings, main: SourceCheckpoint, main_topics: Topics, wall: int) -> Bookmark:
        """Returns the bookmark of a model that has no past here. It starts by `kafka.start`."""
        start = settings.kafka.start if settings.kafka else "latest"
        forgotten = self.forgotten.pop(text_hash(name), None)
        if start == "latest":
            # Taking the main reader's place leaves no gap between now and the first connection of a reader.
            return Bookmark([name], wall).move_to(main.of_topics(main_topics))
        back = max_catch_up(settings.models[name])
        since = wall - (back if start == "earliest" else min(start, back))
        bookmark = forgotten or Bookmark([], since)
        since = max(since, bookmark.since)
        start_times = dict.fromkeys(topics_of(settings, [name]), since)
        return replace(bookmark, models=[name], since=since, start_times=start_times, is_new=True)


def load_bookmarks(database: Database, store: StateStore, settings: Settings, main: SourceCheckpoint) -> Bookmarks:
    """Loads the bookmarks. For a state of format 1, which has none, they are worked out from the models' clocks.

    Format 1 moved the clocks of all its models together, so a model whose clock is behind had been removed. In a topic
    that the others went on reading, that model starts at its clock. The join recognises what it then reads twice.

    No model counts as having run beside such a model, since it may have been renamed. Whichever model has been taking
    the events that name it goes on doing so.
    """
    if "bookmarks" in store:
        return store.load("bookmarks", Bookmarks())
    clocks = {name: load_clock(StateStore(database, name)).time for name in stored_models(database)}
    latest = max(clocks.values(), default=MIN_TIME)
    # A model that never had an event has no clock, and so has a place to keep only if it is configured.
    clocks = {name: clock for name, clock in clocks.items() if clock != MIN_TIME or name in settings.models}
    current = [name for name, clock in clocks.items() if clock in (latest, MIN_TIME)]
    read_on = topics_of(settings, [name for name in current if name in settings.models])
    left_unread = main.of_topics(main.topic_ids.keys() - read_on.keys())
    removed = [Bookmark([name], clock).move_to(left_unread) for name, clock in clocks.items() if name not in current]
    return Bookmarks(current, removed=removed)


def furthest(main: SourceCheckpoint, own: SourceCheckpoint) -> SourceCheckpoint:
    """Returns the further of two checkpoints in each partition. Where a topic's ids differ, `main` decides."""
    ids, offsets = own.topic_ids | main.topic_ids, dict(main.offsets)
    for (topic, number), offset in own.offsets.items():
        if own.topic_ids.get(topic) == ids.get(topic):
            offsets[topic, number] = max(offset, offsets.get((topic, number), 0))
    return SourceCheckpoint(offsets, ids)


def _models_of(bookmarks: list[Bookmark]) -> list[str]:
    return [name for bookmark in bookmarks for name in bookmark.models]


def _resumed(name: str, former: Bookmark, settings: Settings, wall: int) -> Bookmark:
    """Returns the bookmark of a model that is put back. A topic that is new to it starts at the time when it left."""
    since = max(former.since, wall - max_catch_up(settings.models[name]))
    by_time = [topic for topic in topics_of(settings, [name]) if since > former.since or topic not in former.topic_ids]
    start_times = former.start_times | dict.fromkeys(by_time, since)
    return replace(former, models=[name], since=since, start_times=start_times, beside=[])


def _merged(bookmarks: list[Bookmark]) -> Iterator[Bookmark]:
    """Merges the bookmarks that are at the same place in every topic."""
    same_time = defaultdict[int, list[Bookmark]](list)
    for bookmark in bookmarks:
        for other in same_time[bookmark.since]:
            if other == replace(bookmark, models=other.models, start_times=other.start_times):
                other.models, other.start_times = (
                    other.models + bookmark.models,
                    other.start_times | bookmark.start_times,
                )
                break
        else:
            same_time[bookmark.since].append(bookmark)
    return (bookmark for each in same_time.values() for bookmark in each)
