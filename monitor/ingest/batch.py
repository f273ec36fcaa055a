"""What goes into the decoder, and what comes out."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import xxhash

from monitor.config.model import FOLD, ModelSettings
from monitor.config.spelling import MISSING as MISSING
from monitor.config.spelling import OTHER as OTHER
from monitor.core.arrays import Ints
from monitor.core.times import MIN_TIME

Kind = Literal["prediction", "outcome"]
KINDS: tuple[Kind, ...] = ("prediction", "outcome")
Document = dict[str, Any]

NO_TIME = MIN_TIME

# An outcome is a list of facts, each of which puts a number in a slot. Slots are part of the stored format.
NOTHING, RETRACT, LABEL = 0, 1, 2
FIRST_VALUE_ID, FIRST_ITEM_ID = 1 << 62, 1 << 63


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def value_field_id(name: str) -> int:
    return text_hash(name) >> 2 | FIRST_VALUE_ID


def item_field_id(item: str) -> int:
    return text_hash(item) | FIRST_ITEM_ID


@dataclass(frozen=True)
class Unreadable:
    """Stands for a record that its source could not make an object of."""

    reason: str
    detail: str
    text: str


Row = tuple[int, Document | Unreadable, int]
"""Of a file: its line or row number, its content, and roughly how many values it holds."""


@dataclass(frozen=True)
class Records:
    kind: Kind | None  # None on a topic that only models name
    payloads: Sequence[bytes | Document | Unreadable | None]  # None is a tombstone
    positions: Ints  # a number for each record that `origin` can put into words
    origin: Callable[[int], str]
    arrivals: Ints | None = None  # None in a file, where an event arrives at its own time
    topic: str | None = None
    envelope: Callable[[int], tuple[Any, Mapping[str, Any]]] | None = None  # a record's key and headers, by position
    read_at: Ints | None = None  # when each was read, or NO_TIME on a backlog; by default its arrival
    newest_stamp: int = NO_TIME  # for Kafka: the latest record time that a producer or the broker set
    is_history: bool = False  # sent from a file, so that an outcome's arrival says nothing of its time


@dataclass(frozen=True)
class Reject:
    kind: Kind
    origin: str
    reason: str
    detail: str
    model: str | None
    event: str
    unknown_model: str | None = None  # the name that the event gives, if no such model is configured


@dataclass(frozen=True)
class Events:
    """One model's events, in the order read. Either table may be absent.

    Both have hi and lo (the id's hash), place, ts, arrival and lag (from its arrival until it was received).
    Predictions add version, arm, unit, served,
    output, segment_<n> and feature_<n>. Facts add slot, value, event_id (its hash, or 0), first (of its event) and
    carried (by a prediction).
    """

    predictions: pa.Table | None = None
    facts: pa.Table | None = None
    irregular: Counter[str] = field(default_factory=Counter)


@dataclass
class HoldOut:
    """One version's rows of a reference file. Their fold is the last segment, unless a segment has that name."""

    path: Path
    events: list[Events] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


def fold_names(events: Events, settings: ModelSettings) -> list[str | None]:
    """Return the cross-validation fold of each prediction of a hold-out set, or None where its row names no fold."""
    assert events.predictions
    folds = events.predictions[f"segment_{[*settings.segments, FOLD].index(FOLD)}"].to_pylist()
    return [None if fold == MISSING else fold for fold in folds]


References = dict[str, dict[str, HoldOut]]
"""By model and version."""


@dataclass
class Batch:
    events: list[tuple[str, Events]] = field(default_factory=list)  # with the model's name
    rejects: list[Reject] = field(default_factory=list)
    skipped: int = 0

    @property
    def count(self) -> int:
        """Of the events that were read. An outcome that a prediction carries is none of its own."""
        own = (
            events.facts["first"].to_numpy().sum()
            for _, events in self.events
            if events.facts and not events.predictions
        )
        return (
            sum(len(events.predictions or ()) for _, events in self.events)
            + int(sum(own))
            + len(self.rejects)
            + self.skipped
        )

    def extend(self, other: "Batch") -> None:
        self.events += other.events
        self.rejects += other.rejects
        self.skipped += other.skipped
