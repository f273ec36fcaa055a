"""Defines the values that enter and leave the decoder.

A source gives `Records`. The decoder turns them into a `Batch` of `Events` for the join, and a `Reject` for each record
that cannot be used. All times are microseconds since the Unix epoch.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import xxhash

from monitor.config.fields import FOLD
from monitor.config.model import ModelSettings
from monitor.config.source import Format
from monitor.config.spelling import MISSING
from monitor.core.arrays import Ints
from monitor.core.times import MIN_TIME

Kind = Literal["prediction", "outcome"]
KINDS: tuple[Kind, ...] = ("prediction", "outcome")
Document = dict[str, Any]
"""One event as a parsed JSON object, or as a row of a file."""

NO_TIME = MIN_TIME
"""Marks a missing time in a column of times."""

# An outcome is stored as a list of outcome fields, each a field id and a number. An outcome with a label and a revenue
# has two. An outcome that says nothing has the one field NOTHING, and a retraction has RETRACT. Business values and
# ranked items get ids from the hashes of their names, in ranges of their own. All field ids are part of stored state.
NOTHING, RETRACT, LABEL, WEIGHT = 0, 1, 2, 3
MARKER = 4  # no outcome has this field; see `join.successors`
FIRST_VALUE_ID, FIRST_ITEM_ID = 1 << 62, 1 << 63


def text_hash(text: str) -> int:
    """Return a 64-bit hash that is the same in every process and release, so it can be stored."""
    return xxhash.xxh3_64_intdigest(text.encode())


def value_field_id(name: str) -> int:
    """Return the field id of a business value, from FIRST_VALUE_ID up to but not including FIRST_ITEM_ID."""
    return text_hash(name) >> 2 | FIRST_VALUE_ID


def item_field_id(item: str) -> int:
    """Return the field id of a ranked item's relevance, from FIRST_ITEM_ID up."""
    return text_hash(item) | FIRST_ITEM_ID


@dataclass(frozen=True)
class Unreadable:
    """Takes the place of a record that could not be parsed into an object. The decoder makes a `Reject` of it."""

    reason: str
    detail: str
    text: str
    """The record's text, as far as it is known, for the reject's excerpt."""
    context: Document | None = field(default=None, compare=False, repr=False)
    """For a row of a call, its reserved keys. They tell which model the row was meant for."""


Row = tuple[int, Document | Unreadable, int]
"""One row of a file: its line or row number, its content, and roughly how many values it holds."""


@dataclass(frozen=True)
class Records:
    """A batch of undecoded records from one source: a Kafka topic, a file or an HTTP request."""

    kind: Kind | None
    """The kind of event in the source.

    None for a topic that is named only under a model's `predictions` or `outcomes`. That setting then gives the kind.
    """
    payloads: Sequence[bytes | Document | Unreadable | None]
    """Each record's content. None is a Kafka tombstone."""
    positions: Ints
    """Where each record is in its source, packed into one number: partition and offset, or file and line."""
    origin: Callable[[int], str]
    """Describes a position for a message, as in `scores.csv, line 7`."""
    arrivals: Ints | None = None
    """When each record reached Kafka or the daemon. None for a file, where an event arrives at its own timestamp."""
    topic: str | None = None
    envelope: Callable[[int], tuple[Any, Mapping[str, Any]]] | None = None
    """Gives the Kafka key and headers of the record at an index of `payloads`.

    This is Kafka's own metadata, and not a CloudEvents or Debezium envelope.
    """
    read_at: Ints | None = None
    """The wall-clock time at which each record was read, or NO_TIME if it was part of a backlog.

    None means that every record was read at its arrival time.
    """
    newest_record_time: int = NO_TIME
    """The latest Kafka timestamp of these records that a producer or the broker set."""
    is_history: bool = False
    """Whether the records were sent from a file, so that an outcome's arrival says nothing about when it happened."""
    format: Format | None = None
    """The format that the records are known to have. Only the models with that format may then take them."""

    def take(self, indexes: Ints) -> "Records":
        """Return the records at these indexes."""
        chosen, envelope = indexes.tolist(), self.envelope
        return replace(
            self,
            payloads=[self.payloads[index] for index in chosen],
            positions=self.positions[indexes],
            arrivals=None if self.arrivals is None else self.arrivals[indexes],
            read_at=None if self.read_at is None else self.read_at[indexes],
            envelope=envelope and (lambda index: envelope(chosen[index])),
        )

    def slice(self, start: int, end: int) -> "Records":
        """Return the records from the index `start` up to but not including `end`."""
        if start == 0 and end >= len(self.payloads):
            return self
        envelope = self.envelope
        return replace(
            self,
            payloads=self.payloads[start:end],
            positions=self.positions[start:end],
            arrivals=None if self.arrivals is None else self.arrivals[start:end],
            read_at=None if self.read_at is None else self.read_at[start:end],
            envelope=envelope and (lambda index: envelope(start + index)),
        )


@dataclass(frozen=True)
class Share:
    """Says which models to decode some records for, when several Kafka readers read the same records."""

    models: Set[str] | None = None
    """The models whose events are wanted, or None for all. Another model's events are neither decoded nor counted."""
    is_reread: bool = False
    """Whether the records that belong to no model have been counted already."""


WHOLE = Share()
UNCLAIMED_REASONS = ("skipped", "unknown_model", "bad_envelope")
"""Why no model took a record that another model might take. A reason is stored as its place in this list."""


@dataclass(frozen=True)
class Reject:
    """A record that could not be used, and why. The field names are stored and are shown by the API."""

    kind: Kind
    origin: str
    """Where the record is, in words."""
    reason: str
    """A short code by which rejects are counted, such as `bad_score`."""
    detail: str
    """What is wrong, in words."""
    model: str | None
    event: str
    """The start of the record's text."""
    unknown_model: str | None = None
    """The model name that the event gives, if no such model is configured."""


@dataclass(frozen=True)
class Events:
    """One model's decoded events, in the order in which they were read. Either table may be absent.

    Both tables have these columns:

    - `id_hi` and `id_lo`: the halves of the id's 128-bit hash. With `join_on: unit`, `id_lo` is the unit's hash
      instead. `id_hi` is then a hash of the id and the unit, or 0 for an outcome that is not inline.
    - `position`: the record's position in its source. The events of one message share it.
    - `ts` and `arrival`: the event's own timestamp, and its record's arrival time.
    - `lag`: the time from its arrival until the daemon received it.
    """

    predictions: pa.Table | None = None
    """One row per prediction.

    The other columns are `version`, `arm`, `unit` (a hash, or 0), `served` (the index of the predicted class), `output`
    (a list whose meaning depends on the task), and `segment_<n>` and `feature_<n>` in the order of the settings.
    A model with a `weight` also has that column, and a model with `labels.possible_where` has `unlabellable`.
    A model that keeps rows has `id`, as text. `covariate_<n>` follows `covariate_fields`, and is NaN if unknown.
    vectors.py describes the column of an embedding.
    """
    outcome_fields: pa.Table | None = None
    """One row per outcome field.

    The other columns are `field_id`, `value`, `event_id` (a hash, or 0), `first` (whether the row is the
    first of its outcome) and `inline` (whether the outcome came inline, in the prediction's own event).
    """
    data_warnings: Counter[str] = field(default_factory=Counter)
    """The number of accepted predictions with each kind of data warning, such as `unreadable_features`."""


@dataclass
class HoldOut:
    """One version's decoded rows of a reference file.

    Each row's cross-validation fold is decoded as one more segment, unless the model has a segment called `fold`.
    """

    path: Path
    events: list[Events] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


def fold_names(events: Events, settings: ModelSettings) -> list[str | None]:
    """Return the cross-validation fold of each prediction of a hold-out set, or None where its row names no fold."""
    assert events.predictions
    folds = events.predictions[f"segment_{[*settings.segments, FOLD].index(FOLD)}"].to_pylist()
    return [None if fold == MISSING else fold for fold in folds]


References = dict[str, dict[str, HoldOut]]
"""The hold-out sets, by model and then by version."""


@dataclass(frozen=True)
class BadValue:
    """The field value for which an event was rejected.

    The `check` command reads the value from here, so that it need not parse the reject's explanation.
    """

    model: str
    kind: Kind
    reason: str
    value: Any


@dataclass
class Batch:
    """The decoder's output for all models."""

    events: list[tuple[str, Events]] = field(default_factory=list)
    """Pairs of a model's name and its events. A model may occur more than once."""
    rejects: list[Reject] = field(default_factory=list)
    skipped: int = 0
    """The number of events that were left out on purpose, such as tombstones and those that `where` filters out."""
    bad_values: list[BadValue] = field(default_factory=list)
    """The offending value of each reject that a single field value caused."""
    unclaimed: list[tuple[str, Ints]] = field(default_factory=list)
    """The positions of the records that no model took, each group with one of UNCLAIMED_REASONS."""
    unclaimed_rows: list[tuple[str, Ints]] = field(default_factory=list)
    """The same for the rows of calls. A record's position is repeated for each row that no model took."""
    claimed: list[tuple[str, Ints]] = field(default_factory=list)
    """If the records were reread, each model with a position for each event that it took or rejected.

    A row is left out if a model of another reader has taken it too.
    """
    recounted: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many of the claimed records were unclaimed when they were first read, by model and reason."""
    half_statuses: Counter[str] = field(default_factory=Counter)
    """How many of KServe's requests and repeats got each status. They never reach the join. See kserve/pairing.py."""
    waiting: int = 0
    """How many of KServe's responses wait for their requests. They have no status yet, and are not in `count`."""

    @property
    def count(self) -> int:
        """The number of events read, including rejects and skips. An inline outcome is not an event of its own."""
        total = len(self.rejects) + self.skipped + self.half_statuses.total()
        for _, events in self.events:
            if events.predictions:
                total += len(events.predictions)
            elif events.outcome_fields:
                total += int(events.outcome_fields["first"].to_numpy().sum())
        return total

    def extend(self, other: "Batch") -> None:
        self.events += other.events
        self.rejects += other.rejects
        self.skipped += other.skipped
        self.bad_values += other.bad_values
        self.unclaimed += other.unclaimed
        self.unclaimed_rows += other.unclaimed_rows
        self.claimed += other.claimed
        self.recounted += other.recounted
        self.half_statuses += other.half_statuses
        self.waiting += other.waiting
