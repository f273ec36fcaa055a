"""The outcomes that stand for some predictions, once the late, the replaced and the retracted are left out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.statistics import DELIVERY_STREAM, FIRST_VALUE_STREAM, add_delays
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints, expand, group_max, group_sum, run_ends, stack
from monitor.core.times import HOUR, MIN_TIME, SECOND
from monitor.ingest.batch import FIRST_ITEM_ID, LABEL, NO_TIME, RETRACT, value_field_id
from monitor.join.codebook import StoredValue
from monitor.join.records import received
from monitor.tasks.base import NO_GRADES, Grades

BACKFILL_AFTER = HOUR
"""A prediction that arrives this long after its time is history being sent."""


@dataclass(frozen=True)
class KeyedRecords:
    """Records, each with the entry of its id."""

    entry: Ints
    records: Array

    def __add__(self, other: "KeyedRecords") -> "KeyedRecords":
        return KeyedRecords(np.concatenate([self.entry, other.entry]), stack([self.records, other.records]))

    def where(self, chosen: Bools) -> "KeyedRecords":
        return self if chosen.all() else KeyedRecords(self.entry[chosen], self.records.compress(chosen))


class OutcomeColumn(NamedTuple):
    """One kind of outcome. `newest` and `value` have an entry for each prediction that has it."""

    to: Bools
    newest: Ints  # the position of the fact
    value: Floats


class EffectiveOutcomes:
    """The facts that count for each prediction, in order of (prediction, time, reading)."""

    def __init__(
        self, predictions: KeyedRecords, facts: KeyedRecords, wait: Ints | int, settings: ModelSettings
    ) -> None:
        order = np.lexsort((facts.records["seq"], facts.records["ts"], facts.entry))
        of, records, entry = facts.entry[order], facts.records.take(order), predictions.entry
        owner, at = expand(of.searchsorted(entry), of.searchsorted(entry, side="right"))
        in_time = records["ts"][at] <= (predictions.records["ts"] + wait)[owner]
        retracts = in_time & (records["slot"][at] == RETRACT)
        counts = in_time & (at > group_max(owner[retracts], at[retracts], len(entry), MIN_TIME)[owner])
        self.predictions = predictions.records
        self._owner, self._facts = owner[counts], records.take(at[counts])
        self._settings = settings

    def labels(self) -> OutcomeColumn:
        """For a ranking, a list has its label once any item of it is judged."""
        slot = self._facts["slot"]
        return self._given((slot == LABEL) | (slot >= FIRST_ITEM_ID))

    def grades(self) -> Grades:
        """The prediction, the item and the grade of each judgement."""
        if not self._settings.ml_task.has_graded_items:
            return NO_GRADES
        slot = self._facts["slot"]
        at = np.flatnonzero(slot >= FIRST_ITEM_ID)
        at = at[np.lexsort((slot[at], self._owner[at]))]
        at = at[run_ends(self._owner[at], slot[at])]
        return Grades(self._owner[at], slot[at], self._facts["value"][at])

    def values(self, value: StoredValue) -> OutcomeColumn:
        mine = self._facts["slot"] == value_field_id(value.name)
        given = self._given(mine)
        if not value.summed:
            return given
        return given._replace(value=group_sum(self._owner[mine], self._facts["value"][mine], len(given.to))[given.to])

    def tally_delays(self, where: DeltaBuilder, given: OutcomeColumn, code: int | None = None) -> None:
        """Of the labels, or of the business value with that code."""
        if not len(given.newest):
            return
        by_class = given.value.astype(np.int64) if code is None and self._settings.classes else 0
        ts, where, facts = self.predictions["ts"][given.to], where.subset(given.to), self._facts.take(given.newest)
        backfill_after = max(BACKFILL_AFTER, self._settings.timing.bucket)
        timed = self.predictions["arrival"][given.to] - ts <= backfill_after
        # History that is produced to a live topic with its old record times is a backlog too.
        is_backlog = self.predictions["lag_seconds"][given.to] > backfill_after // SECOND
        arrival = np.where(is_backlog, np.maximum(facts["arrival"], facts["ts"]), received(facts))
        add_delays(where, by_class if code is None else FIRST_VALUE_STREAM + code, arrival - ts, timed)
        if self._settings.labels.absent == "negative":
            sent = facts["ts"]
            add_delays(where, DELIVERY_STREAM, arrival - sent, timed & (sent != NO_TIME))

    def _given(self, chosen: Bools) -> OutcomeColumn:
        at = np.flatnonzero(chosen)
        at = at[run_ends(self._owner[at])]
        return OutcomeColumn(
            np.bincount(self._owner[at], minlength=len(self.predictions)) > 0, at, self._facts["value"][at]
        )
