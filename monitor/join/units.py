"""Matches outcomes with predictions by unit and time, for `labels.join_on: unit`.

Each prediction takes the outcomes of its unit whose timestamps lie in its *span*. The span runs from the prediction's
timestamp to `wait` after it, with both ends included. With `applies_to: latest`, the span ends early, just before the
same version's next prediction for the unit. An inline outcome has no span, and belongs to the predictions of its id.

For example, with `wait: 30d` and predictions on days 0, 10 and 20, an outcome on day 35 applies to the last two. With
`latest`, it applies only to the last.

The key of a record is its `id_lo`, in which the decoder puts the unit's hash. The row changes give each prediction a
key index and a copy of its fields, so the later stages apply the same rules as in a join by id.
"""

from collections.abc import Sequence

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Ints, expand, group_max, run_ends, run_starts
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.ingest.batch import LABEL, RETRACT
from monitor.join import unit_limits
from monitor.join.delta import OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.index import BY_UNIT, Index
from monitor.join.matcher import JoinedRows, Match, key_count
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import deadlines, id_hashes, is_dated, mix
from monitor.join.successors import Successors


class UnitMatcher:
    """The `Matcher` of a join by unit. `waits` has the `wait` of each settings version."""

    key_fields = BY_UNIT

    def __init__(self, settings: ModelSettings, waits: Ints) -> None:
        self._waits = waits
        self._only_latest = self.has_markers = settings.labels.applies_to == "latest"
        self._has_positive_class = settings.ml_task.has_positive_class

    def split(self, chunk: Array, are_predictions: bool, predictions: Index, fields: Index) -> Sequence[Array]:
        return unit_limits.split(chunk, are_predictions, predictions, fields, self._only_latest)

    def same_ids(self, known: KeyedRecords, records: Array) -> KeyedRecords:
        return known.where(_has_id_of(known.records, records))

    def identities(self, predictions: KeyedRecords) -> Array:
        identities: Array = mix(id_hashes(predictions.records)) ^ predictions.records["version_hash"]
        return identities

    def has_room_for_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Bools:
        return unit_limits.has_room_for_predictions(known, new, fields, self._only_latest)

    def has_room_for_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Bools:
        return unit_limits.has_room_for_outcomes(predictions, before, new, self._only_latest)

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Match:
        # The other versions' predictions of the same ids go along, so that a paired experiment can compare them.
        is_sibling = _has_id_of(known.records, new.records)
        siblings = known.where(is_sibling)
        rows = siblings + new
        outcomes, changes = _UnitOutcomes(fields, rows), list[RowChange]()
        ends, markers = deadlines(rows.records, self._waits), fields.records[:0]
        if self._only_latest:
            successors = Successors(known + new, fields, self._waits)
            known_ends, new_ends = np.split(successors.span_ends, [len(known)])
            # A new prediction can take over an outcome only if its unit has one that is no older.
            may_lose = np.isin(known.key_index, outcomes.units)
            changes += self._shorten_spans(known.where(may_lose), known_ends[may_lose], fields)
            ends, markers = np.concatenate([known_ends[is_sibling], new_ends]), successors.missing_markers()

        row, at = outcomes.pairs(rows, ends)
        joined, is_new = KeyedRecords(row, fields.records.take(at)), row >= len(siblings)
        numbers = np.split(np.arange(len(rows)), [len(siblings)])
        changes.append(
            PredictionsAdded(KeyedRecords(numbers[0], siblings.records), KeyedRecords(numbers[1], new.records), joined)
        )
        needed_until = group_max(at[is_new], rows.records["expires"][row[is_new]], len(fields), MIN_TIME)
        replaced = int(np.count_nonzero(self._has_replaced_label(joined, len(rows))[len(siblings) :]))
        return Match(changes, needed_until, np.zeros(len(fields), bool), markers, {"replaced_labels": replaced})

    def add_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Match:
        ends = self._span_ends(predictions, before)
        # Ruling out the spans that end before the unit's first new outcome is much faster than searching for them.
        is_open = ends >= _earliest(new, key_count(predictions, new))[predictions.key_index]
        candidates = np.flatnonzero(
            is_open | _has_id_of(predictions.records, new.records.compress(new.records["inline"]))
        )
        open_predictions = KeyedRecords(predictions.key_index[candidates], predictions.records.take(candidates))
        row, at = _UnitOutcomes(new, open_predictions).pairs(open_predictions, ends[candidates])
        row = candidates[row]
        needed_until = group_max(at, predictions.records["expires"][row], len(new), MIN_TIME)
        # Only an inline outcome can be late. Any other outcome that lies in no span waits for a prediction.
        deadline = group_max(at, deadlines(predictions.records, self._waits)[row], len(new), MIN_TIME)
        is_late = (deadline != MIN_TIME) & (new.records["ts"] > deadline)
        if not len(row):
            return Match([], needed_until, is_late)

        past_grace = self._count_past_grace(predictions.records.take(row), at, new.records)
        is_changed = _has_id_of(predictions.records, predictions.records.take(row[run_starts(row)]))
        changed, fields = predictions.where(is_changed), before + new
        row, at = _UnitOutcomes(fields, changed).pairs(changed, ends[is_changed])
        after = KeyedRecords(row, fields.records.take(at))
        change = OutcomesChanged(_numbered(changed), after.where(at < len(before)), after)
        was_replaced, is_replaced = (self._has_replaced_label(part, len(changed)) for part in (change.before, after))
        replaced = int(np.count_nonzero(is_replaced & ~was_replaced))
        warnings = {"replaced_labels": replaced, "outcomes_past_grace": past_grace}
        return Match([change], needed_until, is_late, data_warnings=warnings)

    def join_rows(self, known: KeyedRecords, fields: KeyedRecords, chosen: Bools) -> JoinedRows:
        rows, numbers = known.where(chosen), np.flatnonzero(chosen)
        ends, markers = deadlines(rows.records, self._waits), fields.records[:0]
        if self._only_latest:
            successors = Successors(rows, fields, self._waits)
            ends, markers = successors.span_ends, successors.missing_markers()
        row, at = _UnitOutcomes(fields, rows).pairs(rows, ends)
        outcomes = KeyedRecords(numbers[row], fields.records.take(at))
        return JoinedRows(KeyedRecords(numbers, rows.records), outcomes, at, markers)

    def _count_past_grace(self, met: Array, at: Ints, fields: Array) -> int:
        """Counts the outcomes that came after the first predictions of their `wait` would have expired.

        The prediction `met[i]` has met the field `at[i]`. The expired predictions are taken to have been remembered
        for as long as those that are left, which is longer than `wait` + `grace` for history.
        """
        if self._only_latest:
            return 0
        slack = group_max(at, met["expires"] - deadlines(met, self._waits), len(fields), MIN_TIME)
        is_event = fields["first"] & is_dated(fields) & (slack != MIN_TIME)
        return int(np.count_nonzero(fields["arrival"][is_event] - fields["ts"][is_event] >= slack[is_event]))

    def _span_ends(self, predictions: KeyedRecords, fields: KeyedRecords) -> Ints:
        """Returns the last timestamp of each prediction's span. `predictions` must have all those of its units."""
        if self._only_latest:
            return Successors(predictions, fields, self._waits).span_ends
        return deadlines(predictions.records, self._waits)

    def _shorten_spans(self, known: KeyedRecords, ends: Ints, fields: KeyedRecords) -> list[RowChange]:
        """Takes from the known predictions the outcomes that now belong to a later one. `ends` are the new ends."""
        if not len(known):
            return []
        outcomes, old_ends = _UnitOutcomes(fields, known), self._span_ends(known, fields)
        loses = outcomes.count(known, old_ends) > outcomes.count(known, ends)
        if not loses.any():
            return []
        is_changed = _has_id_of(known.records, known.records.compress(loses))
        changed = known.where(is_changed)
        pairs = (outcomes.pairs(changed, times[is_changed]) for times in (old_ends, ends))
        before, after = (KeyedRecords(row, fields.records.take(at)) for row, at in pairs)
        return [OutcomesChanged(_numbered(changed), before, after)]

    def _has_replaced_label(self, joined: KeyedRecords, rows: int) -> Bools:
        """Marks the rows whose label is replaced by another one with a later timestamp, with no retraction between.

        The later outcome may be another event and no correction, as a win-back after a churn is, so the report counts
        such rows. A negative that turns positive is the usual course of things, and is not marked.
        """
        field_id = joined.records["field_id"]
        at = np.flatnonzero(((field_id == LABEL) | (field_id == RETRACT)) & ~joined.records["inline"])
        at = at[run_ends(joined.key_index[at], joined.records["ts"][at])]
        row, value, is_label = joined.key_index[at], joined.records["value"][at], field_id[at] == LABEL
        differs = value[1:] < value[:-1] if self._has_positive_class else value[1:] != value[:-1]
        replaces = (row[1:] == row[:-1]) & is_label[1:] & is_label[:-1] & differs
        return np.bincount(row[1:][replaces], minlength=rows) > 0


class _UnitOutcomes:
    """The outcome fields of some units, sorted so that the fields in a span are next to each other.

    Only `predictions` can be looked up, since the fields that are older than all of their unit's are left out.
    """

    def __init__(self, fields: KeyedRecords, predictions: KeyedRecords) -> None:
        records, since = fields.records, _earliest(predictions, key_count(fields, predictions))
        dated = np.flatnonzero(is_dated(records) & (records["ts"] >= since[fields.key_index]))
        self.units = np.unique(fields.key_index[dated])
        """The key indexes of the units that have a field left, not counting inline fields."""
        # A timestamp's rank takes few bits, so one integer can hold both the unit and the time.
        self._times, rank = np.unique(records["ts"][dated], return_inverse=True)
        places = fields.key_index[dated] * len(self._times) + rank
        order = np.lexsort((records["seq"][dated], places))
        self._dated, self._places = dated[order], places[order]
        inline = np.flatnonzero(records["inline"])
        ids = id_hashes(records.take(inline))
        order = np.argsort(ids)
        self._inline, self._ids = inline[order], ids[order]

    def pairs(self, predictions: KeyedRecords, ends: Ints) -> tuple[Ints, Ints]:
        """Pairs each prediction with each of its fields, and returns the indexes of both.

        The fields of the spans come first, by prediction and then in order of time. The inline fields follow.
        """
        row, at = expand(*self._ranges(predictions, ends))
        if not len(self._inline):
            return row, self._dated[at]
        ids = id_hashes(predictions.records)
        own_row, own_at = expand(self._ids.searchsorted(ids), self._ids.searchsorted(ids, side="right"))
        return np.concatenate([row, own_row]), np.concatenate([self._dated[at], self._inline[own_at]])

    def count(self, predictions: KeyedRecords, ends: Ints) -> Ints:
        """Counts the fields in each prediction's span."""
        starts, stops = self._ranges(predictions, ends)
        return stops - starts

    def _ranges(self, predictions: KeyedRecords, ends: Ints) -> tuple[Ints, Ints]:
        """Returns where the fields of each span start and stop in `_dated`."""
        unit_start = predictions.key_index * len(self._times)
        first, after_last = self._times.searchsorted(predictions.records["ts"]), self._times.searchsorted(ends, "right")
        return self._places.searchsorted(unit_start + first), self._places.searchsorted(unit_start + after_last)


def _earliest(part: KeyedRecords, units: int) -> Ints:
    """Returns the earliest timestamp of each unit's records, or MAX_TIME if it has none."""
    return -group_max(part.key_index, -part.records["ts"], units, -MAX_TIME)


def _numbered(predictions: KeyedRecords) -> KeyedRecords:
    return KeyedRecords(np.arange(len(predictions)), predictions.records)


def _has_id_of(predictions: Array, others: Array) -> Bools:
    """Marks the predictions that have the id and the unit of one of the others."""
    # A table of the hashes' first bits rules out most of the predictions, at a fraction of the cost of sorting them.
    bits = len(others).bit_length() + 4
    is_taken, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
    is_taken[(others["id_hi"] >> shift).view(np.int64)] = True
    found: Bools = is_taken[(predictions["id_hi"] >> shift).view(np.int64)]
    if found.any():
        found[found] = np.isin(id_hashes(predictions.compress(found)), id_hashes(others))
    return found
