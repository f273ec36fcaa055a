"""Joins one model's predictions with their outcomes, whichever arrives first.

The joiner takes encoded records and returns a `JoinDelta`. A `Matcher` says which records belong together, by id or by
unit and time. The joiner stores the records, and decides each event's status:

- A prediction is a *duplicate* if the same version has scored its id before. It is *late* if its timestamp lies in a
  period whose ids have been forgotten, since it could then be an undetected duplicate.
- An outcome is a *duplicate* if an earlier outcome of its id has the same event id or, without event ids, the same
  timestamp and content. It is *late* if its timestamp is more than `wait` after that of every prediction of its id. If
  its id has no prediction yet, the outcome waits for a prediction.
- In a join by unit, an outcome's duplicates are among those of its unit, and an outcome that applies to no prediction
  waits. An event is *skipped* if its unit is over the limits in `unit_limits`.

A record is remembered for `wait` + `grace`. An outcome field must outlive every prediction that it applies to, or a
correction could not subtract the field's old cells. If a new prediction would outlive a field, the field is stored
again with a later expiry.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Array, Bools, Ints, run_ends, run_starts, stack
from monitor.core.times import HOUR, MAX_TIME, MIN_TIME
from monitor.join.codebook import Codebook
from monitor.join.contribution import Contribution
from monitor.join.delta import JoinDelta, merge_deltas
from monitor.join.forgotten import ForgottenPeriods, period_summariser
from monitor.join.index import Index, Keys
from monitor.join.matcher import IdMatcher, Match, Matcher
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, EncodedEvents, chunks, mix, prediction_dtype
from monitor.join.removal import Removal, keys_in_scope, remove_predictions
from monitor.join.scope import Scope
from monitor.join.units import UnitMatcher
from monitor.store.database import Database
from monitor.store.state import Documents, StateStore

EXPIRY_STEPS = 500
"""Expiry times are rounded up to one of this many steps of `wait` + `grace`, which keeps an `ExpiryCounter` small."""
RETRY_WITHIN = HOUR
"""A duplicate prediction more than this from the original's timestamp is no retry, even if its output is equal."""
NUMBER_BATCH_SIZE = 500_000
"""The most outputs and feature bins that are joined at once. This bounds the memory for a model with many classes."""
MIN_CELLS_PER_DELTA = 10_000
"""Chunks share one delta until it has this many cell rows, since each block in the buckets slows every read."""


@dataclass
class ExpiryCounter:
    """Counts records by their expiry time, without keeping the records."""

    by_expiry: dict[int, int] = field(default_factory=dict)
    expired: int = 0

    @property
    def count(self) -> int:
        """How many have not expired yet."""
        return sum(self.by_expiry.values())

    def add(self, expiries: Ints, sign: int = 1) -> None:
        if len(expiries):
            times, counts = np.unique(expiries, return_counts=True)
            self.add_counts(times, sign * counts)

    def add_counts(self, times: Ints, counts: Ints) -> None:
        """Adds `counts[i]` records that expire at `times[i]`. A time may repeat."""
        starts = np.flatnonzero(run_starts(times))
        for time, count in zip(times[starts].tolist(), np.add.reduceat(counts, starts).tolist(), strict=True):
            self.by_expiry[time] = self.by_expiry.get(time, 0) + count
            if not self.by_expiry[time]:
                del self.by_expiry[time]

    def advance(self, clock: int) -> None:
        for time in [time for time in self.by_expiry if time <= clock]:
            self.expired += self.by_expiry.pop(time)


class JoinState(msgspec.Struct):
    """The joiner's counters, which cannot be rebuilt from its records."""

    fields_read: int = msgspec.field(default=0, name="facts_read")
    waiting: ExpiryCounter = msgspec.field(default_factory=ExpiryCounter)  # outcomes that have no prediction
    data_warnings: dict[str, int] = msgspec.field(default_factory=dict, name="irregular")

    def count_warning(self, kind: str, count: int) -> None:
        if count:
            self.data_warnings[kind] = self.data_warnings.get(kind, 0) + count


class JoinStats(msgspec.Struct, frozen=True):
    """The join's gauges, for the report. A cluster adds up those of its shards."""

    waiting: int = 0  # outcomes that are waiting for a prediction
    unmatched: int = 0  # outcomes that expired without a prediction
    remembered: int = 0  # predictions that have not expired
    data_warnings: dict[str, int] = msgspec.field(default_factory=dict, name="irregular")

    def __add__(self, other: "JoinStats") -> "JoinStats":
        counts = self.waiting + other.waiting, self.unmatched + other.unmatched, self.remembered + other.remembered
        return JoinStats(*counts, dict(Counter(self.data_warnings) + Counter(other.data_warnings)))


class Joiner:
    """The join of one model, or of one shard of its keys. Creating a joiner loads its index.

    `clock` is the time by which records expire. It must never run backwards, even across restarts.
    """

    def __init__(self, model: str, codebook: Codebook, database: Database, store: StateStore, clock: int) -> None:
        self.settings = settings = codebook.settings
        dtype = prediction_dtype(settings, codebook)
        self._state = store.load("join", JoinState())
        self._clock = clock
        self._lifetime = settings.labels.wait + settings.labels.grace
        by_id = settings.labels.join_on == "id"
        self._matcher: Matcher = IdMatcher(codebook.waits) if by_id else UnitMatcher(settings, codebook.waits)
        self._chunk_size = NUMBER_BATCH_SIZE // int(dtype["output"].shape[0] + dtype["bins"].shape[0])
        self._contribution = Contribution(settings, codebook)
        key, bucket = self._matcher.key_fields, settings.timing.bucket
        self._predictions = Index(database, model, "predictions", dtype, clock, key, period_summariser(bucket))
        self._outcome_fields = Index(database, model, "facts", OUTCOME_FIELD, clock, key)
        self._forgotten = ForgottenPeriods(database, model, bucket)
        self._remembered = ExpiryCounter()
        for summary in self._predictions.summaries():
            self._remembered.add_counts(summary["expires"], summary["count"])
            self._forgotten.remember_summary(summary)
        self._expire()

    @property
    def stats(self) -> JoinStats:
        waiting = self._state.waiting
        return JoinStats(waiting.count, waiting.expired, self._remembered.count, dict(self._state.data_warnings))

    @property
    def next_expiry(self) -> int:
        """When `stats` next change unless events come, or MAX_TIME if no id is stored."""
        return min([MAX_TIME, *self._state.waiting.by_expiry, *self._remembered.by_expiry])

    def admit(self, events: EncodedEvents) -> Array:
        """Counts a batch's data warnings, and returns its outcome fields. Sets their `seq` to the order of reading."""
        for kind, count in events.data_warnings.items():
            self._state.count_warning(kind, count)
        return self._numbered(events.outcome_fields)

    def join(self, predictions: Array, outcome_fields: Array, start: int) -> Iterator[JoinDelta]:
        """Joins the records of the time slice that begins at `start`, predictions first, and yields what they change.

        Both arrays are in order of arrival, and the outcome fields have been through `admit`.
        """
        deltas: list[JoinDelta] = []
        for are_predictions, chunk in chunks(predictions, outcome_fields, self._chunk_size):
            parts = self._matcher.split(chunk, are_predictions, self._predictions, self._outcome_fields)
            for number, part in enumerate(parts):
                # The parts of a chunk overlap in time, so they cannot share a delta, which is in order of arrival.
                if number or sum(len(cells) for delta in deltas for cells in delta.cells) >= MIN_CELLS_PER_DELTA:
                    yield replace(merge_deltas(deltas), start=start)
                    deltas = []
                deltas.append(self._add_predictions(part) if are_predictions else self._add_outcomes(part))
        yield replace(merge_deltas(deltas), start=start)

    def advance(self, clock: int) -> None:
        """Forgets the records that expire at or before `clock`. An earlier time than the last changes nothing."""
        if clock > self._clock:
            self._clock = clock
            self._expire()

    def remove(self, scope: Scope, with_outcomes: bool) -> Iterator[Removal]:
        """Removes a scope's predictions from a joiner that has just been saved, and yields what that changes.

        The index is given up, so the caller must then save the joiner and create a new one.
        """
        predictions, fields, matcher = self._predictions, self._outcome_fields, self._matcher
        in_scope, replaced = keys_in_scope(predictions.journal, fields.journal, scope, matcher), [np.empty(0, np.int64)]
        wait_until = int(self._expiry_after(np.array(self._clock)))
        for at in range(0, len(in_scope), self._chunk_size):
            for part in matcher.split(in_scope[at : at + self._chunk_size], False, predictions, fields):
                keys = Keys.from_records(part, matcher.key_fields)[0]
                known, stored = (
                    KeyedRecords(*predictions.find(keys, self._clock)),
                    self._find_outcome_fields(keys),
                )
                removal = remove_predictions(matcher, known, stored, scope, with_outcomes, wait_until)
                for records, sign in ((removal.old_fields, -1), (removal.new_fields, 1)):
                    self._state.waiting.add(records["expires"][_is_event(records) & ~records["matched"]], sign)
                replaced.append(removal.old_fields["seq"])
                fields.journal.append(stack([removal.new_fields, self._numbered(removal.markers)]))
                yield removal
        numbers = np.sort(np.concatenate(replaced))
        fields.abandon()
        if len(numbers):
            fields.remove(lambda old: numbers.take(numbers.searchsorted(old["seq"]), mode="clip") == old["seq"])
        predictions.remove(scope.holds)
        self._forgotten.reopen(scope)

    def save(self, clock: int) -> Documents:
        """Writes new records to the journal, and deletes those expired by `clock`. Returns the counters to store."""
        self._predictions.save(clock)
        self._outcome_fields.save(clock)
        self._forgotten.save()
        return {"join": self._state}

    def _expire(self) -> None:
        self._state.waiting.advance(self._clock)
        self._remembered.advance(self._clock)
        self._forgotten.advance(self._clock)
        self._predictions.expire(self._clock)
        self._outcome_fields.expire(self._clock)

    def _add_predictions(self, records: Array) -> JoinDelta:
        records["expires"] = self._expiry(records)
        keys, key_index = Keys.from_records(records, self._matcher.key_fields)
        known, read = KeyedRecords(*self._predictions.find(keys, self._clock)), KeyedRecords(key_index, records)

        # A prediction is new if no earlier record, stored or in this chunk, has the same id and version.
        both = self._matcher.same_ids(known, records) + read
        stored = len(both) - len(read)
        first = _first_occurrence(self._matcher.identities(both))[stored:]
        is_new = first == stored + np.arange(len(records))
        if not is_new.all():
            conflicts = _count_conflicts(records[~is_new], both.records[first[~is_new]])
            self._state.count_warning("conflicting_repeats", conflicts)
        offered = read.where(is_new & ~self._forgotten.covers(records))
        fields = self._find_outcome_fields(keys)
        new = offered.where(self._matcher.has_room_for_predictions(known, offered, fields))
        duplicate, skipped = len(records) - int(np.count_nonzero(is_new)), len(offered) - len(new)
        late = len(records) - duplicate - len(offered)
        self._state.count_warning("late_predictions", late)
        self._state.count_warning("busy_unit_predictions", skipped)

        match = self._matcher.add_predictions(known, new, fields)
        if len(fields):
            self._keep_matched(fields.records, match.needed_until)
        self._predictions.add(new.records, self._clock)
        self._remembered.add(new.records["expires"])
        self._forgotten.remember(new.records)
        return JoinDelta(
            predictions=new.records,
            row_changes=match.changes,
            cells=self._apply(match),
            statuses=+Counter(accepted=len(new), duplicate=duplicate, late=late, skipped=skipped),
            predictions_read=len(records),
            last_arrival=int(records["arrival"][-1]),
        )

    def _add_outcomes(self, fields: Array) -> JoinDelta:
        """Joins a chunk of outcome fields. The fields of one outcome must be next to each other."""
        keys, key_index = Keys.from_records(fields, self._matcher.key_fields)
        before = self._find_outcome_fields(keys)

        # A field is new if its identity first occurs in its own event. The stored fields count as event 0.
        event = np.concatenate([np.zeros(len(before.records), np.int64), np.cumsum(fields["first"])])
        # In a join by unit, `id_hi` tells apart the inline outcomes of a unit's predictions.
        identity = np.concatenate([part["identity"] ^ part["id_hi"] for part in (before.records, fields)])
        identity ^= mix(np.concatenate([before.key_index, key_index]).view(np.uint64))
        offered = KeyedRecords(key_index, fields).where((event[_first_occurrence(identity)] == event)[len(before) :])
        predictions = KeyedRecords(*self._predictions.find(keys, self._clock))
        has_room = self._matcher.has_room_for_outcomes(predictions, before, offered)
        self._state.count_warning("busy_unit_outcomes", int(np.count_nonzero(~has_room & offered.records["first"])))

        new = offered.where(has_room)
        match, records = self._matcher.add_outcomes(predictions, before, new), new.records
        records["matched"] = match.needed_until != MIN_TIME
        records["expires"] = np.maximum(self._expiry(records), match.needed_until)
        # Late fields are stored too: a version that scores the id later may be in time for them.
        self._outcome_fields.add(records, self._clock)

        is_event, is_late = _is_event(records), match.is_late & records["first"]
        self._state.count_warning("late_carried_outcomes", int(np.count_nonzero(is_late & ~is_event)))
        self._state.waiting.add(records["expires"][is_event & ~records["matched"]])
        read, distinct, taken, late = (
            int(np.count_nonzero(marked))
            for marked in (_is_event(fields), _is_event(offered.records), is_event, is_event & is_late)
        )
        return JoinDelta(
            outcomes=fields if fields["first"].all() else fields.compress(fields["first"]),
            row_changes=match.changes,
            cells=self._apply(match),
            statuses=+Counter(accepted=taken - late, duplicate=read - distinct, late=late, skipped=distinct - taken),
            late_outcomes=int(np.count_nonzero(is_late)),
            fields_read=len(fields),
            last_arrival=int(fields["arrival"][-1]),
        )

    def _apply(self, match: Match) -> list[CellDeltas]:
        """Stores a match's markers and counts its data warnings. Returns the cells of its row changes."""
        if len(match.markers):
            self._outcome_fields.add(self._numbered(match.markers), self._clock)
        for kind, count in match.data_warnings.items():
            self._state.count_warning(kind, count)
        return [cells for change in match.changes for cells in self._contribution.count_change(change)]

    def _numbered(self, fields: Array) -> Array:
        """Gives the fields the next values of `seq`, and returns them."""
        fields["seq"] = self._state.fields_read + np.arange(len(fields))
        self._state.fields_read += len(fields)
        return fields

    def _expiry(self, records: Array) -> Ints:
        """Returns `wait` + `grace` after the latest of each record's timestamp, its arrival and the clock."""
        return self._expiry_after(np.maximum(np.maximum(records["ts"], records["arrival"]), self._clock))

    def _expiry_after(self, times: Ints) -> Ints:
        step = max(self._lifetime // EXPIRY_STEPS, 1)
        return (times + self._lifetime) // step * step + step

    def _find_outcome_fields(self, keys: Keys) -> KeyedRecords:
        """Returns the stored outcome fields of these keys. A field that was stored twice is given as its last copy."""
        key_index, fields = self._outcome_fields.find(keys, self._clock)
        if not len(fields) or np.diff(np.sort(fields["seq"])).all():
            return KeyedRecords(key_index, fields)
        order = np.lexsort((fields["matched"], fields["expires"], fields["seq"]))
        order = order[run_ends(fields["seq"][order])]
        return KeyedRecords(key_index[order], fields.take(order))

    def _keep_matched(self, fields: Array, needed_until: Ints) -> None:
        """Marks stored outcome fields as matched, and keeps each until the new predictions that it meets expire.

        `needed_until` is that expiry, or MIN_TIME for a field that meets no new prediction.
        """
        was_waiting = ~fields["matched"] & (needed_until != MIN_TIME)
        self._state.waiting.add(fields["expires"][was_waiting & _is_event(fields)], sign=-1)
        store_again = was_waiting | (needed_until > fields["expires"])
        copies = fields.compress(store_again)
        copies["matched"], copies["expires"] = True, np.maximum(copies["expires"], needed_until[store_again])
        self._outcome_fields.add(copies, self._clock)


def _is_event(fields: Array) -> Bools:
    """Marks one field of each outcome event. An outcome that is inline in a prediction is not an event of its own."""
    is_event: Bools = fields["first"] & ~fields["inline"]
    return is_event


def _first_occurrence(values: Array) -> Ints:
    """Returns the position at which each value first occurs: [7, 8, 7] gives [0, 1, 0]."""
    # Repeats are rare, and a plain sort shows that there are none in a fifth of the time.
    if run_starts(np.sort(values)).all():
        return np.arange(len(values))
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _count_conflicts(repeats: Array, originals: Array) -> int:
    """Counts the duplicate predictions that are not retries, since their output, class or timestamp differs."""
    outputs_differ = (repeats["output"].view(np.uint64) != originals["output"].view(np.uint64)).any(axis=1)
    far_apart = np.abs(repeats["ts"] - originals["ts"]) > RETRY_WITHIN
    return int(np.count_nonzero(outputs_differ | far_apart | (repeats["served"] != originals["served"])))
