"""Defines `Matcher`, which decides which outcomes belong to which predictions, and implements it for a join by id.

The joiner stores records under a *key*, removes duplicates and expires what is old. For each chunk of events, it looks
up the stored records of the chunk's keys, and asks the matcher what the new records change. A matcher keeps no state.
`units.UnitMatcher` is the other matcher.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from monitor.core.arrays import Array, Bools, Ints, group_max
from monitor.core.times import MIN_TIME
from monitor.join.delta import OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.index import BY_ID, Index, KeyFields
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, deadlines


@dataclass(frozen=True)
class Match:
    """What some new records change. Each method of `Matcher` says which outcome fields the two arrays describe."""

    changes: Sequence[RowChange]
    needed_until: Ints
    """The latest expiry of the predictions that each field has met, or MIN_TIME if it has met none."""
    is_late: Bools
    """Whether each field has met predictions, and is past the `wait` of all of them."""
    markers: Array = field(default_factory=lambda: np.empty(0, OUTCOME_FIELD))
    """Records that the matcher needs later. The joiner stores them among the outcome fields until they expire."""
    data_warnings: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class JoinedRows:
    """Stored predictions with their outcome fields, numbered as in a `RowChange`."""

    predictions: KeyedRecords
    outcomes: KeyedRecords
    field_index: Ints  # which of the stored fields each of `outcomes` is
    markers: Array = field(default_factory=lambda: np.empty(0, OUTCOME_FIELD))  # those that these predictions lack


class Matcher(Protocol):
    """Within one call, all the records are numbered by the same keys. New records are in order of arrival."""

    key_fields: KeyFields
    has_markers: bool

    def split(self, chunk: Array, are_predictions: bool, predictions: Index, fields: Index) -> Sequence[Array]:
        """Splits a chunk into parts whose stored records fit in memory. The records of one key stay in one part."""

    def same_ids(self, known: KeyedRecords, records: Array) -> KeyedRecords:
        """Returns the known predictions that have the id of one of the `records`."""

    def identities(self, predictions: KeyedRecords) -> Array:
        """Returns a number for each prediction, which is equal only for duplicates."""

    def has_room_for_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Bools:
        """Marks the new predictions that are within their key's limits."""

    def has_room_for_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Bools:
        """Marks the new outcome fields that are within their key's limits. An outcome fits whole or not at all."""

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Match:
        """Matches new predictions with the stored `fields`. The result's arrays describe those fields."""

    def add_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Match:
        """Matches new outcome fields with the stored predictions. The result's arrays describe the new fields."""

    def join_rows(self, known: KeyedRecords, fields: KeyedRecords, chosen: Bools) -> JoinedRows:
        """Joins the chosen predictions as if the others had never come. Their numbers do not depend on the choice."""


class IdMatcher:
    """Gives an outcome to every version's prediction of its id. `waits` has the `wait` of each settings version."""

    key_fields = BY_ID
    has_markers = False

    def __init__(self, waits: Ints) -> None:
        self._waits = waits

    def split(self, chunk: Array, are_predictions: bool, predictions: Index, fields: Index) -> Sequence[Array]:
        return [chunk]

    def same_ids(self, known: KeyedRecords, records: Array) -> KeyedRecords:
        return known

    def identities(self, predictions: KeyedRecords) -> Array:
        identities: Array = predictions.key_index << 32 | predictions.records["version_hash"]
        return identities

    def has_room_for_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Bools:
        return np.ones(len(new), bool)

    def has_room_for_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Bools:
        return np.ones(len(new), bool)

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords) -> Match:
        needed_until = np.empty(0, np.int64)
        if len(fields):
            expiries = group_max(new.key_index, new.records["expires"], key_count(new, fields), MIN_TIME)
            needed_until = expiries[fields.key_index]
        return Match([PredictionsAdded(known, new, fields)], needed_until, np.zeros(len(fields), bool))

    def add_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords) -> Match:
        ids, scored = key_count(predictions, new), predictions.key_index
        deadline = group_max(scored, deadlines(predictions.records, self._waits), ids, MIN_TIME)[new.key_index]
        needed_until = group_max(scored, predictions.records["expires"], ids, MIN_TIME)[new.key_index]
        is_late = (deadline != MIN_TIME) & (new.records["ts"] > deadline)
        changed = predictions.where(np.bincount(new.key_index[~is_late], minlength=ids)[scored] > 0)
        changes = [OutcomesChanged(changed, before, before + new)] if len(changed) else []
        return Match(changes, needed_until, is_late)

    def join_rows(self, known: KeyedRecords, fields: KeyedRecords, chosen: Bools) -> JoinedRows:
        has_prediction = np.isin(fields.key_index, known.key_index[chosen])
        return JoinedRows(known.where(chosen), fields.where(has_prediction), np.flatnonzero(has_prediction))


def key_count(*parts: KeyedRecords) -> int:
    """Returns the length of an array that the key indexes of all the parts can index."""
    return 1 + max(int(part.key_index.max(initial=-1)) for part in parts)
