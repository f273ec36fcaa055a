"""Works out what it changes in the join to remove some predictions, as if they had never come.

An outcome of a removed prediction has one of three fates:

- If a prediction that stays has it too, it stays. Under `applies_to: latest`, it also goes to the prediction before.
- Otherwise, if it came inside the prediction's own event, it is removed with that event.
- Otherwise it waits for a prediction again, for a whole `wait` + `grace`, unless the user asks to remove it.

The joiner applies the result to its stored records (see `Joiner.remove`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from monitor.core.arrays import Array, Bools, Ints, group_max, stack
from monitor.core.times import MIN_TIME
from monitor.ingest.batch import MARKER
from monitor.join.delta import OutcomesChanged, PredictionsAdded
from monitor.join.matcher import JoinedRows, Matcher, key_count
from monitor.join.outcomes import KeyedRecords
from monitor.join.scope import Scope
from monitor.store.journal import Journal

_KEY = np.dtype([("id_hi", "<u8"), ("id_lo", "<u8")])


@dataclass(frozen=True)
class Removal:
    """What the removal changes for some ids or units. The later stages undo `undone`, and then apply `changes`."""

    undone: PredictionsAdded  # the change that would bring the removed predictions back
    changes: Sequence[OutcomesChanged]  # of the predictions that stay
    old_fields: Array  # the stored outcome fields that are removed or replaced
    new_fields: Array  # their replacements
    markers: Array


def remove_predictions(
    matcher: Matcher, known: KeyedRecords, fields: KeyedRecords, scope: Scope, with_outcomes: bool, wait_until: int
) -> Removal:
    """Removes the scope from all the stored records of some keys. An outcome that is kept expires at `wait_until`."""
    is_gone = scope.holds(known.records)
    before = matcher.join_rows(known, fields, np.ones(len(known), bool))
    gone, left = before.predictions.where(is_gone), before.predictions.where(~is_gone)
    was_theirs, is_shared = (_needed_until(before, rows, len(fields)) != MIN_TIME for rows in (gone, left))
    is_dropped = was_theirs & ~is_shared & (fields.records["inline"] | with_outcomes)
    is_dropped |= _is_marker_in(scope, fields.records)

    kept = fields.where(~is_dropped)
    after = matcher.join_rows(known, kept, ~is_gone)
    needed_until = _needed_until(after, left, len(kept))
    is_renewed = was_theirs[~is_dropped] | (needed_until > kept.records["expires"])
    is_renewed |= (needed_until != MIN_TIME) & ~kept.records["matched"]
    renewed, needed_until = kept.records.compress(is_renewed), needed_until[is_renewed]
    renewed["matched"] = needed_until != MIN_TIME
    renewed["expires"] = np.maximum(np.maximum(renewed["expires"], needed_until), wait_until)

    siblings = matcher.same_ids(left, gone.records)
    return Removal(
        undone=PredictionsAdded(siblings, gone, _outcomes_of(before, siblings + gone)),
        changes=list(_gains(matcher, left, before, after)),
        old_fields=stack([fields.records.compress(is_dropped), kept.records.compress(is_renewed)]),
        new_fields=renewed,
        markers=after.markers,
    )


def keys_in_scope(predictions: Journal, fields: Journal, scope: Scope, matcher: Matcher) -> Array:
    """Returns one record, with the fields `id_hi` and `id_lo`, for each key that has something to remove."""
    parts = [_keys(block.compress(scope.holds(block)), matcher) for block in predictions.read()]
    if matcher.has_markers:
        parts += [_keys(block.compress(_is_marker_in(scope, block)), matcher) for block in fields.read()]
    return np.unique(stack([np.empty(0, _KEY), *parts]).view(f"V{_KEY.itemsize}")).view(_KEY)


def _keys(records: Array, matcher: Matcher) -> Array:
    keys = np.zeros(len(records), _KEY)
    for name in matcher.key_fields:
        keys[name] = records[name]
    return keys


def _is_marker_in(scope: Scope, fields: Array) -> Bools:
    """Marks the markers of removed predictions. A marker has its version's hash as its identity."""
    is_marker: Bools = fields["field_id"] == MARKER
    return is_marker & scope.holds(fields, version_field="identity")


def _needed_until(joined: JoinedRows, predictions: KeyedRecords, field_count: int) -> Ints:
    """Returns, for each stored field, the latest expiry among the `predictions` that have it, or else MIN_TIME."""
    keys = key_count(predictions, joined.outcomes)
    by_key = group_max(predictions.key_index, predictions.records["expires"], keys, MIN_TIME)
    return group_max(joined.field_index, by_key[joined.outcomes.key_index], field_count, MIN_TIME)


def _outcomes_of(joined: JoinedRows, predictions: KeyedRecords) -> KeyedRecords:
    return joined.outcomes.where(np.isin(joined.outcomes.key_index, predictions.key_index))


def _gains(matcher: Matcher, left: KeyedRecords, before: JoinedRows, after: JoinedRows) -> Iterator[OutcomesChanged]:
    """Yields the change of the predictions that take over a removed successor's outcomes, if there are any."""
    keys = key_count(left, before.outcomes, after.outcomes)
    old, new = (np.bincount(each.outcomes.key_index, minlength=keys)[left.key_index] for each in (before, after))
    if (old != new).any():
        changed = matcher.same_ids(left, left.records.compress(old != new))
        yield OutcomesChanged(changed, _outcomes_of(before, changed), _outcomes_of(after, changed))
